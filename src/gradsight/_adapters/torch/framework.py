"""How PyTorch differs from other frameworks, and its words for a fix. It imports no framework."""

from gradsight._core.framework import Framework, Wording

_WORDING = Wording(
    learning_rate="lr=",
    penalty_factor="weight_decay=, or the factor of the penalty in the loss,",
    logit_loss="CrossEntropyLoss or BCEWithLogitsLoss",
    squeeze="prediction.squeeze(-1)",
    leaky_activation="nn.LeakyReLU or nn.GELU",
    he_initializer="with torch.nn.init.kaiming_normal_",
    clip_gradients="call torch.nn.utils.clip_grad_norm_(parameters, 1.0) before each step",
    gradient_breaks=".detach(), .item(), .numpy(), torch.tensor(x), no_grad, argmax or round",
    escaped_form="a NumPy array or a Python number",
    or_maximize=", and for maximize=True",
    add_activation="Put an activation, such as nn.ReLU(), after each but the last of them.",
    initialise_at_random="Keep the modules' own initialisation, or use nn.init.kaiming_normal_.",
    zero_gradients="Call optimizer.zero_grad() after each optimizer.step(), or before the next "
    "backward pass.",
    hand_over_weights="Make the optimizer from model.parameters() after the last change to the "
    "model. To freeze a weight, call requires_grad_(False).",
    hand_over_gradient="Call zero_grad() before backward(), and not between it and step().",
    pick_rows="Pick those rows from the parameter's .grad.",
    sync_replicas="Wrap the whole model in DistributedDataParallel after loading it, call the "
    "wrapper and not its .module, and run the last backward pass of a step outside no_sync.",
    training_mode="Call model.train() before training, and again after each evaluation.",
    causal_mask="Give every self-attention layer a causal mask, as is_causal=True or attn_mask= "
    "does.",
    keep_float32="Keep the weights in float32, and run the forward pass under torch.autocast.",
    match_loss_scale="Call scaler.scale(loss).backward(), then scaler.step(optimizer) and "
    "scaler.update().",
    remove_stop="Remove the detach(), .data or torch.tensor(...) there. If it is meant, set "
    "requires_grad to False for what lies before.",
    hidden_layers="They run inside torch.compile or a CUDA graph, where reading them would change "
    "the results. For a compiled module, inside_compiled=True or "
    "--inside-compiled takes them from a side pass. Otherwise leave it uncompiled.",
    unseen_pass="Call watch before the forward pass, and take gradients with backward or "
    "autograd.grad.",
    unused_tap="Call gs.tap on the way to the loss, outside no_grad and compiled code.",
)
TORCH = Framework("torch", _WORDING, "sum", needs_tape=False, sees_leftovers=True)
