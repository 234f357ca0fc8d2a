"""A small compiled model on pmpp's three ops, checked against plain PyTorch."""

import torch

import pmpp

FRAMES, SIDE, CLASSES = 8, 64, 10


def model(frames, background, weight, bias):
    gray = pmpp.grayscale(frames)
    foreground = pmpp.vadd(gray, background, alpha=-1)
    return pmpp.matmul(foreground.flatten(1), weight, bias, activation="relu")


def reference(frames, background, weight, bias):
    red, green, blue = frames.unbind(-1)
    foreground = 0.2989 * red + 0.5870 * green + 0.1140 * blue - background
    return torch.relu(foreground.flatten(1) @ weight + bias)


def main():
    if torch.cuda.is_available():
        device = "cuda"
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        device = "cpu"
        print("No GPU found: running on the CPU, where the ops use their PyTorch formulas.")

    torch.manual_seed(0)
    inputs = (
        torch.rand(FRAMES, SIDE, SIDE, 3, device=device),
        torch.rand(SIDE, SIDE, device=device),
        torch.randn(SIDE * SIDE, CLASSES, device=device) / SIDE,
        torch.randn(CLASSES, device=device) / 10,
    )
    expected = reference(*(tensor.double() for tensor in inputs))

    for name, function in ("eager", model), ("compiled", torch.compile(model, fullgraph=True)):
        scores = function(*inputs).double()
        torch.testing.assert_close(scores, expected, rtol=1e-4, atol=1e-4)
        error = (scores - expected).abs().max()
        print(f"{name:>8}: classes {scores.argmax(1).tolist()}, within {error:.1e} of fp64 PyTorch")
    print("All results match.")


if __name__ == "__main__":
    main()
