"""What only a whole run shows, on tiny PyTorch programs."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam

import gradsight as gs

pytestmark = pytest.mark.filterwarnings("ignore:gradsight. training (went non-finite|spiked)")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network(*middle, units=3):
    return nn.Sequential(nn.Linear(4, 16), *middle, nn.ReLU(), nn.Linear(16, units))


def classifying(model):
    return lambda: F.cross_entropy(model(x := torch.randn(32, 4)), x[:, :3].argmax(1))


def loop(loss, optimizer, steps=60, before=None, clip=None):
    losses = []
    for step in range(steps):
        if before:
            before(step, optimizer)
        optimizer.zero_grad()
        (value := loss()).backward()
        if clip:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
        optimizer.step()
        losses.append(value.item())
    return losses


@pytest.fixture
def diagnose(tmp_path):
    def diagnose(model, loss=None, optimizer=None, every=2, **options):
        optimizer = optimizer or Adam(model.parameters(), 2e-2)
        with gs.watch(model, dir=tmp_path, every=every):
            diagnose.losses = loop(loss or classifying(model), optimizer, **options)
        report = gs.diagnose(tmp_path)
        assert not [reason for reason in report.unchecked if "the rule failed" in reason]
        return [finding for finding in report.findings if finding.severity != "note"]

    return diagnose


def places(findings):
    return [(finding.code, finding.name, finding.step) for finding in findings]


def codes(findings):
    return [finding.code for finding in findings]


def test_a_model_that_is_left_in_eval(diagnose):
    model = network(nn.Dropout(0.1))
    found = diagnose(model, before=lambda step, _: model.train(step < 20))
    assert places(found) == [("eval-mode", "1", 20)]


def test_a_layer_that_is_replaced(diagnose):
    model = network()

    def replace(step, _):
        if step == 20:
            model[2] = copy.deepcopy(model[2])

    assert places(diagnose(model, before=replace)) == [("not-updated", "2.weight", 20)]


@pytest.mark.parametrize(("length", "expected"), [(10, ["schedule-mismatch"]), (60, [])])
def test_a_schedule_that_runs_out(diagnose, length, expected):
    def decay(step, optimizer):
        optimizer.param_groups[0]["lr"] = 2e-2 * max(1 - step / length, 0)

    assert codes(diagnose(network(), before=decay)) == expected


@pytest.mark.parametrize(
    ("kind", "rate", "expected"), [(SGD, 0.5, ["clipping-dominates"]), (Adam, 0.02, [])]
)
def test_a_tiny_limit_matters_unless_the_optimizer_is_blind_to_scale(
    diagnose, kind, rate, expected
):
    model = network()
    assert codes(diagnose(model, None, kind(model.parameters(), rate), clip=1e-3)) == expected


class Mixture(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.bias, self.router = torch.tensor([bias, 0, 0, 0]), nn.Linear(4, 4)
        self.experts = nn.ModuleList(network() for _ in range(4))

    def forward(self, x):
        weight, choice = (self.router(x) + self.bias).softmax(-1).max(-1, keepdim=True)
        return weight * sum((choice == i) * expert(x) for i, expert in enumerate(self.experts))


@pytest.mark.parametrize(("bias", "expected"), [(9.0, ["router-collapse"]), (0.0, [])])
def test_a_router_with_one_favourite(diagnose, bias, expected):
    assert codes(diagnose(nn.Sequential(Mixture(bias)), steps=110, every=8)) == expected


class Sharpening(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.out, self.scale = nn.Linear(1, 8), nn.Linear(32, 3), 1.0

    def forward(self, x):
        h = self.query(x[..., None])[:, None]
        return self.out(F.scaled_dot_product_attention(h, h, h, scale=self.scale).flatten(1))


@pytest.mark.parametrize(("growth", "expected"), [(1.2, ["attention-collapse"]), (1, [])])
def test_attention_logits_that_grow(diagnose, growth, expected):
    model = nn.Sequential(layer := Sharpening())
    found = diagnose(model, before=lambda step, _: setattr(layer, "scale", 0.1 * growth**step))
    assert codes(found) == expected


def test_a_bounded_head_under_a_hand_written_loss(diagnose):
    model = network(units=1).append(nn.Tanh())
    found = diagnose(model, lambda: (model(x := torch.randn(32, 4)) - 5 * x[:, :1]).abs().mean())
    assert places(found) == [("output-loss-mismatch", "3", 0)]


def test_a_relu_on_the_logits_that_costs_a_class(diagnose):
    model = network().append(nn.ReLU())
    model[2].bias.data[0] = -9
    (found,) = diagnose(model)
    assert found.code == "output-loss-mismatch"
    assert "gave 0 for every example" in found.message


def test_a_model_too_simple_for_its_task_is_not_blamed_on_a_penalty(diagnose):
    model, x = nn.Linear(2, 1), torch.randn(32, 2)
    x = torch.cat([x, -x])
    y = (x.prod(1, keepdim=True) > 0).float()
    optimizer = SGD(model.parameters(), 0.5)
    (found,) = diagnose(
        model, lambda: F.binary_cross_entropy_with_logits(model(x), y), optimizer, steps=120
    )
    assert (found.code, found.fix[:18]) == ("stalled", "Add a hidden layer")


def test_a_finished_run_at_chance_gets_a_warning(diagnose):
    model = network()
    model[2].bias.data[0] = 0.5
    found = diagnose(model, None, SGD(model.parameters(), 3e-3), steps=24)
    assert [(each.code, each.severity) for each in found] == [("stopped-early", "warning")]


def test_a_message_has_the_true_first_loss(diagnose):
    model = nn.Linear(3, 1)

    def loss():
        return F.mse_loss(model(x := torch.randn(4, 3)), x.sum(1, keepdim=True))

    found = diagnose(model, loss, SGD(model.parameters(), 500), every=1)
    assert f"from {diagnose.losses[0]:.4g} to NaN or Inf" in found[0].message


def test_the_classes_of_a_model_that_returns_a_dict(diagnose):
    """Its best loss is ln 8, which is also the logarithm of its width."""

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.body = nn.Embedding(32, 8), nn.Linear(8, 8)

        def forward(self, x, y):
            return {"loss": F.cross_entropy(self.body(self.table(x)) @ self.table.weight.T, y)}

    def loss():
        x = torch.randint(32, (128,))
        return model(x, x // 8 * 8 + torch.randint(8, (128,)))["loss"]

    model = Tied()
    assert diagnose(model, loss, steps=200, every=8) == []


def test_a_summed_loss_that_grows_with_the_episode(diagnose):
    model, lengths = network(units=2), iter(range(2, 400, 5))

    def loss():
        policy = torch.distributions.Categorical(logits=model(torch.randn(next(lengths), 4)))
        return -policy.log_prob(policy.sample()).sum()

    assert diagnose(model, loss, Adam(model.parameters(), 1e-3)) == []


def test_a_gradient_that_fades_in_both_directions_does_not_explode(diagnose):
    model = nn.ModuleList([nn.GRU(1, 4, 2, bidirectional=True, batch_first=True), nn.Linear(8, 1)])

    def loss():
        x = torch.randn(8, 32, 1)
        return F.mse_loss(model[1](model[0](x)[0][:, -1]), x[:, -1])

    assert diagnose(model, loss, steps=10) == []


def test_branches_side_by_side_are_no_chain(diagnose, tmp_path):
    branches = nn.ModuleList(nn.Linear(4, 3) for _ in range(5))
    loss = classifying(lambda x: sum(each(x) / 4**i for i, each in enumerate(branches)))
    assert diagnose(branches, loss, Adam(branches.parameters(), 1e-3), steps=10) == []
    assert not [f for f in gs.diagnose(tmp_path).findings if f.code.endswith("gradients")]


def test_a_model_that_arrives_trained_is_not_told_to_raise_its_rate(diagnose):
    model = network()
    loop(classifying(model), Adam(model.parameters(), 2e-2))
    assert diagnose(model, None, Adam(model.parameters(), 1e-6)) == []


def test_each_of_two_models_in_turn_keeps_its_finding(tmp_path):
    models = nn.ModuleList([network(), network()])
    with gs.watch(models, dir=tmp_path, every=4):
        for model in models:
            loop(classifying(model), SGD(model.parameters(), 1e-6), 30)
    assert codes(gs.diagnose(tmp_path).findings) == ["learning-rate-low"] * 2


@pytest.mark.parametrize("seed", [1, 4, 12], ids=["a low first loss", "a high one", "no bit moves"])
def test_a_tiny_rate_is_found_whatever_the_first_batch(tmp_path, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-9)
    with gs.watch(model, dir=tmp_path):
        for _ in range(200):
            x = torch.randn(16, 4)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x[:, :1] - x[:, 1:2]).backward()
            optimizer.step()
    assert gs.diagnose(tmp_path).findings[0].code == "learning-rate-low"


def test_a_weight_that_only_an_l1_penalty_reaches_has_no_gradient(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 1))
    optimizer, x = SGD(model.parameters(), 0.01), torch.randn(16, 4)
    with gs.watch(model, dir=tmp_path):
        for _ in range(25):
            optimizer.zero_grad()
            loss = model[1](model[0](x).detach()).square().mean()
            (loss + 0.01 * model[0].weight.abs().sum()).backward()
            optimizer.step()
    assert "'0.weight' got only a penalty's gradient" in gs.diagnose(tmp_path).findings[0].message
