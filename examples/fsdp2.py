"""Train a model whose weights, gradients and optimiser state are shared out among several GPUs.

    torchrun --nproc-per-node 8 examples/fsdp2.py Qwen/Qwen3-VL-8B-Instruct train.jsonl trained
    torchrun --nproc-per-node 4 examples/fsdp2.py baidu/ERNIE-4.5-VL-28B-A3B-PT train.jsonl adapter \\
        --rank 8 --learning-rate 2e-4
"""

import os

from finetuning import Run, command_line, with_adapter
from transformers import AutoModelForImageTextToText


def main() -> None:
    parser = command_line(__doc__, learning_rate=1e-5)
    parser.add_argument("--rank", type=int, help="train a LoRA adapter of this rank, and not every weight")
    arguments = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        parser.error("FSDP needs several processes: start this with torchrun or accelerate launch.")
    sharding = {"version": 2, "activation_checkpointing": True, "cpu_ram_efficient_loading": True}
    run = Run(arguments, fsdp=True, fsdp_config=sharding, activation_checkpointing=False)

    # No device_map: the first process reads the weights, and each GPU receives only its shard.
    model = AutoModelForImageTextToText.from_pretrained(arguments.model)
    run.train(with_adapter(model, arguments.rank) if arguments.rank else model)


if __name__ == "__main__":
    main()
