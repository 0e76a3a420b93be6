"""Trains tiny models with the real trainers, and leaves their output folders in the current one.

In the faulty ones, a layer grows from step 30 on, until it overflows.
"""

import lightning
import torch
import transformers
from accelerate import Accelerator

GROWING = "model.layers.1.mlp.down_proj.weight"
ROWS = torch.randint(16, (8, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    )


def grow(model, step):
    with torch.no_grad():
        model.get_parameter(GROWING).mul_(1 if step < 30 else 2 if step < 40 else 1e10)


class Grow(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        grow(model, state.global_step)


def trainer(folder, callbacks):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=60,
        save_steps=5,
        logging_steps=1,
        learning_rate=3e-3,
        report_to="tensorboard",
        use_cpu=True,
        disable_tqdm=True,
    )
    transformers.Trainer(llama(), arguments, train_dataset=DATA, callbacks=callbacks).train()


class Module(lightning.LightningModule):
    def __init__(self, grows):
        super().__init__()
        self.net = llama()
        self.grows = grows

    def training_step(self, batch):
        loss = self.net(**batch).loss
        self.log("train_loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        if self.grows:
            grow(self.net, self.global_step)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)


def fit(folder, grows):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=5, save_top_k=-1, save_last=True)
    lightning.Trainer(
        default_root_dir=folder,
        max_steps=60,
        log_every_n_steps=1,
        callbacks=[saver],
        accelerator="cpu",
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(grows), torch.utils.data.DataLoader(DATA, batch_size=4))


def accelerate(folder):
    from accelerate.utils import ProjectConfiguration

    accelerator = Accelerator(
        cpu=True, project_config=ProjectConfiguration(folder, automatic_checkpoint_naming=True)
    )
    model = llama()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3))
    for step in range(1, 61):
        optimizer.zero_grad()
        accelerator.backward(model(input_ids=ROWS, labels=ROWS).loss)
        optimizer.step()
        grow(model, step)
        if step % 5 == 0:
            accelerator.save_state()


if __name__ == "__main__":
    trainer("trainer-healthy", [])
    trainer("trainer", [Grow()])
    fit("lightning-healthy", grows=False)
    fit("lightning", grows=True)
    accelerate("accelerate")
