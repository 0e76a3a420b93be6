"""Real trainers on tiny models. Importing this turns off all that they would send anywhere."""

import os

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_OFFLINE="1",
    DO_NOT_TRACK="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
    TOKENIZERS_PARALLELISM="false",
)

import random

import datasets
import lightning
import peft
import tokenizers
import torch
import transformers
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

STEPS = 24
WORDS = [f"w{number}" for number in range(29)]


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def language_model():
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def _counts():
    """Words that count up, which can be learnt. Their lengths differ, so batches have padding."""
    chance = random.Random(0)
    return [WORDS[(first := chance.randrange(18)) : first + chance.randint(6, 11)] for _ in range(96)]


def _arguments(**changes):
    return {
        "output_dir": "out",
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "learning_rate": 3e-3,
        "warmup_steps": 3,
        "logging_steps": 6,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        **changes,
    }


def trainer(model=None, **changes):
    words = tokenizer()
    return transformers.Trainer(
        model or language_model(),
        transformers.TrainingArguments(**_arguments(**changes)),
        transformers.DataCollatorForLanguageModeling(words, mlm=False),
        [words(" ".join(count)) for count in _counts()],
    )


def lora():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return trainer(peft.get_peft_model(language_model(), config), gradient_accumulation_steps=2)


def sft():
    texts = datasets.Dataset.from_list([{"text": " ".join(count)} for count in _counts()])
    return SFTTrainer(language_model(), SFTConfig(**_arguments()), None, texts, processing_class=tokenizer())


def dpo():
    def pair(count):
        answer = [f" {word}" for word in count[3:]]
        return {"prompt": " ".join(count[:3]), "chosen": "".join(answer), "rejected": "".join(answer[::-1])}

    return DPOTrainer(
        language_model(),
        language_model(),
        DPOConfig(**_arguments()),
        train_dataset=datasets.Dataset.from_list([pair(count) for count in _counts()]),
        processing_class=tokenizer(),
    )


class Regression(lightning.LightningModule):
    def __init__(self, bad_step=None):
        super().__init__()
        self.bad_step = bad_step
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))

    def _loss(self, x):
        return torch.nn.functional.mse_loss(self.layers(x), x[:, :1])

    def training_step(self, x):
        loss = self._loss(x)
        self.log("loss", loss)
        return (loss - 1e3).sqrt() if self.global_step == self.bad_step else loss

    def validation_step(self, x):
        self.log("validation_loss", self._loss(x))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


def fit(bad_step=None, **changes):
    torch.manual_seed(0)
    loaders = [torch.utils.data.DataLoader(torch.randn(count, 4), 8) for count in (64, 16)]
    options = {"accelerator": "cpu", "max_steps": STEPS, "gradient_clip_val": 1.0, "log_every_n_steps": 4}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    runner = lightning.Trainer(**options | quiet | changes)
    runner.fit(Regression(bad_step), *loaders)
    return runner
