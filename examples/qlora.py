"""Train a LoRA adapter on a model held in 4 bits, experts included.

python examples/qlora.py baidu/ERNIE-4.5-VL-28B-A3B-PT train.jsonl adapter --max-length 2048
"""

import torch
from finetuning import Run, command_line, with_adapter
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig


def main() -> None:
    parser = command_line(__doc__, learning_rate=2e-4)
    parser.add_argument("--rank", type=int, default=8)
    arguments = parser.parse_args()
    run = Run(arguments)

    dtype = torch.bfloat16 if run.settings.bf16 else torch.float32
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForImageTextToText.from_pretrained(
        arguments.model, quantization_config=quantization, dtype=dtype, device_map=run.settings.device
    )
    run.train(with_adapter(model, arguments.rank))


if __name__ == "__main__":
    main()
