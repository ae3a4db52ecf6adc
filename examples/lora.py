"""Train a LoRA adapter.

python examples/lora.py HuggingFaceTB/SmolVLM-256M-Instruct examples/invoice.jsonl adapter
torchrun --nproc-per-node 4 examples/lora.py Qwen/Qwen3-VL-8B-Instruct train.jsonl adapter
"""

from finetuning import Run, command_line, with_adapter
from transformers import AutoModelForImageTextToText


def main() -> None:
    parser = command_line(__doc__, learning_rate=2e-4)
    parser.add_argument("--rank", type=int, default=8)
    arguments = parser.parse_args()
    run = Run(arguments)

    model = AutoModelForImageTextToText.from_pretrained(arguments.model, device_map=run.settings.device)
    run.train(with_adapter(model, arguments.rank))


if __name__ == "__main__":
    main()
