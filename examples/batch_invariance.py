"""Does a row's result depend on how many other rows are in the batch?"""

import torch

import pmpp

BATCHES = (2, 16, 17, 64, 256)


def main():
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        device, dtype, width = "cuda", torch.bfloat16, 4096
    else:
        print("No GPU found: on the CPU, pmpp.matmul is PyTorch's product and is not invariant.")
        device, dtype, width = "cpu", torch.float32, 512
    torch.manual_seed(0)
    x = torch.randn(max(BATCHES), width, device=device, dtype=dtype)
    weight = torch.randn(width // 4, width, device=device, dtype=dtype)

    def changed(matmul, rows):
        alone, in_batch = matmul(x[:1], weight.T)[0], matmul(x[:rows], weight.T)[0]
        return int((alone != in_batch).sum())

    print(f"Elements of row 0, out of {len(weight)}, that differ from its result alone:")
    print("batch  torch.matmul  pmpp.matmul")
    for rows in BATCHES:
        ours = changed(pmpp.matmul, rows)
        print(f"{rows:5}  {changed(torch.matmul, rows):12}  {ours:11}")
        assert ours == 0 or not on_gpu


if __name__ == "__main__":
    main()
