"""Converts GPT-2, with random weights, and compares a training step. Needs `transformers`."""

import copy

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import pmpp


def step(model, tokens):
    torch.manual_seed(0)  # The same dropout for both models.
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    return loss.item(), model.lm_head.weight.grad.float()


def main():
    torch.manual_seed(0)
    if torch.cuda.is_available():
        device, dtype, config, shape = "cuda", torch.bfloat16, GPT2Config(), (2, 1024)
    else:
        print("No GPU found: running a much smaller GPT-2 on the CPU.")
        config = GPT2Config(n_embd=32, n_layer=2, n_head=2)
        device, dtype, shape = "cpu", torch.float32, (2, 16)
    with torch.device(device):
        original = GPT2LMHeadModel(config).to(dtype)
        tokens = torch.randint(config.vocab_size, shape)

    model = pmpp.nn.convert(copy.deepcopy(original))
    model.load_state_dict(original.state_dict())  # Checkpoints load as before.
    assert model.lm_head.weight is model.transformer.wte.weight
    print("Converted:", [n for n, m in model.named_modules() if isinstance(m, pmpp.nn.Linear)])

    (loss, gradient), (torch_loss, torch_gradient) = step(model, tokens), step(original, tokens)
    error = (gradient - torch_gradient).norm() / torch_gradient.norm()
    print(f"Loss {loss:.4f}, and {torch_loss:.4f} in PyTorch; gradients differ by {error:.1e}.")
    assert abs(loss - torch_loss) <= 2**-8 * torch_loss and error < 0.05
    print("The training step matches PyTorch.")


if __name__ == "__main__":
    main()
