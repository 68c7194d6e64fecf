"""Healthy reinforcement learning. Each case returns how badly its agent ends up doing."""

import copy
from statistics import mean

import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F
from torch.optim import Adam

from benchmarks.diagnosis.registry import healthy
from benchmarks.diagnosis.tuning._torch import mlp
from benchmarks.diagnosis.variety._loops import descend, digits, train


@torch.no_grad()
def balance(choose, limit=100):
    """One episode of keeping a pole upright by pushes to the left or right."""
    state, states, actions = 0.05 * torch.randn(2), [], []
    while len(states) < limit and (abs(state[0]) < 1 or len(states) < 2):
        states.append(state)
        actions.append(choose(state))
        speed = state[1] + 0.1 * (3 * state[0] + 6 * actions[-1] - 3)
        state = torch.stack([state[0] + 0.1 * speed, speed])
    return torch.stack(states), torch.stack(actions)


def returns(length, discount=0.97):
    return (1 - discount ** torch.arange(length, 0, -1)) / (1 - discount)


def episodes(watch, models, choose, learn, count=120):
    lengths = []
    with watch(models):
        for _ in range(count):
            states, actions = balance(choose)
            learn(states, actions)
            lengths.append(len(states))
    return 1 - mean(lengths[-20:]) / 100


def sampling(policy):
    return lambda state: Categorical(logits=policy(state)[:2]).sample()


@healthy
def reinforce_with_a_summed_loss(watch):
    optimizer = Adam((policy := mlp(2, 32, 2)).parameters(), 1e-2)

    def learn(states, actions):
        gains = returns(len(states))
        odds = Categorical(logits=policy(states)).log_prob(actions)
        descend(optimizer, -(odds * (gains - gains.mean()) / gains.std()).sum())

    return episodes(watch, policy, sampling(policy), learn)


@healthy
def reinforce_with_no_baseline(watch):
    optimizer = Adam((policy := mlp(2, 32, 2)).parameters(), 5e-3)

    def learn(states, actions):
        costs = F.cross_entropy(policy(states), actions, reduction="none")
        descend(optimizer, (costs * returns(len(states))).sum())

    return episodes(watch, policy, sampling(policy), learn)


@healthy
def actor_critic_with_one_body(watch):
    optimizer = Adam((model := mlp(2, 64, 3)).parameters(), 2e-2)

    def learn(states, actions):
        (logits, values), gains = model(states).split(2, 1), returns(len(states))[:, None]
        odds = Categorical(logits=logits).log_prob(actions)[:, None]
        critic = F.smooth_l1_loss(values, gains, reduction="sum")
        descend(optimizer, critic - (odds * (gains - values.detach())).sum())

    return episodes(watch, model, sampling(model), learn)


@healthy
def proximal_policy_optimisation(watch):
    actor, critic = (mlp(2, 32, 32, n, activation=nn.Tanh) for n in (2, 1))
    optimizer = Adam((both := nn.ModuleDict({"actor": actor, "critic": critic})).parameters(), 2e-3)

    def learn(states, actions):
        gains = returns(len(states))
        old = Categorical(logits=actor(states)).log_prob(actions).detach()
        advantage = F.layer_norm(gains - critic(states)[:, 0].detach(), gains.shape)
        for _ in range(4):
            ratio = (Categorical(logits=actor(states)).log_prob(actions) - old).exp()
            surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            descend(optimizer, 0.5 * ((critic(states)[:, 0] - gains) ** 2).mean() - surrogate)

    return episodes(watch, both, sampling(actor), learn, 80)


@healthy
def deep_q_learning(watch):
    optimizer, memory = Adam((model := mlp(2, 48, 48, 2)).parameters(), 2e-3), []
    target = copy.deepcopy(model)

    def choose(state):
        return model(state).argmax() if torch.rand(()) > 0.15 else torch.randint(2, ())

    def learn(states, actions):
        goes_on = torch.arange(len(states)) < len(states) - 1
        memory.extend(list(zip(states, actions, states.roll(-1, 0), goes_on, strict=True))[:99])
        target.load_state_dict(model.state_dict())
        for _ in range(8):
            chosen = (memory[at] for at in torch.randint(len(memory), (64,)))
            now, action, then, lives = map(torch.stack, zip(*chosen, strict=True))
            worth = 1 + 0.97 * lives * target(then).max(1).values.detach()
            descend(optimizer, F.mse_loss(model(now).gather(1, action[:, None])[:, 0], worth))

    return episodes(watch, model, choose, learn, 60)


@healthy
def deterministic_actor_and_critic(watch):
    actor, critic = mlp(3, 32, 1).append(nn.Tanh()), mlp(4, 48, 48, 1)
    optimizers = [Adam(actor.parameters(), 1e-3), Adam(critic.parameters(), 3e-3)]
    with watch(nn.ModuleDict({"actor": actor, "critic": critic})):
        for _ in range(200):
            states = torch.randn(64, 3)
            actions = actor(states).detach() + 0.3 * torch.randn(64, 1)
            costs = (actions - states[:, :1].sin()) ** 2
            descend(optimizers[1], F.mse_loss(critic(torch.cat([states, actions], 1)), -costs))
            descend(optimizers[0], -critic(torch.cat([states, actor(states)], 1)).mean())
    return costs.mean().item()


@healthy
def gaussian_policy(watch):
    policy = mlp(3, 32, 2, activation=nn.Tanh)

    def loss():
        centre, spread = policy(states := torch.randn(64, 3)).T
        actions = (odds := Normal(centre, F.softplus(spread) + 0.1)).sample()
        costs = (actions - states[:, 0] + states[:, 1]).abs()
        return (odds.log_prob(actions) * (costs - costs.mean())).mean()

    return train(watch, policy, loss)


@healthy
def contextual_bandit(watch):
    policy = mlp(64, 32, 10)

    def loss():
        x, y = digits(64)
        actions = (odds := Categorical(logits=policy(x))).sample()
        return -(odds.log_prob(actions) * (actions == y)).mean() - 0.05 * odds.entropy().mean()

    return train(watch, policy, loss)
