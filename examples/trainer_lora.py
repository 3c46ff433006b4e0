"""Fine-tunes a language model on a text file with LoRA, through Hugging Face's Trainer.

    pip install '.[transformers]' peft
    zeroshard launch --ranks 2 -- python examples/trainer_lora.py README.md FOLDER

FOLDER gets checkpoints and the adapter, which `peft.AutoPeftModelForCausalLM` opens.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DefaultDataCollator, TrainingArguments

import zeroshard
from zeroshard.transformers import Trainer  # where the script had: from transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("folder")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()
zeroshard.init_distributed()  # on one machine, this listens on loopback only

tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = torch.tensor(tokenizer(args.text.read_text()).input_ids)
samples = [{"input_ids": window, "labels": window} for window in ids.unfold(0, 64, 64)]
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
torch.manual_seed(0)  # for the adapters' start
lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")

trainer = Trainer(
    model=get_peft_model(model, lora),
    args=TrainingArguments(
        args.folder,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        logging_steps=5,
        save_steps=10,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=samples,
    data_collator=DefaultDataCollator(),  # the windows need no padding, nor a token for it
    processing_class=tokenizer,
    zeroshard_config={"zero_optimization": {"stage": 3}},
)
trainer.train(resume_from_checkpoint=args.resume or None)
trainer.save_model()
