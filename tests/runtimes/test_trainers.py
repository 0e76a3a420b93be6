"""Findings in the terms of Trainer, TRL, Lightning, accelerate, Keras and IPython."""

import json
from pathlib import Path

import pytest
from harness import command, script, watch
from safetensors.numpy import load_file

# Each case is a `watch` block of its own, so that one process imports a library for all of them.
CASES = """
    import json, whynan
    reports = {}
    def case(name, work):
        with whynan.watch(out=name) as run:
            work()
        reports[name] = run.to_dict()
        open("reports.json", "w").write(json.dumps(reports))
"""


def findings(body, framework="torch", **options):
    watch(script(CASES + body, **options), mode=None, framework=framework)
    reports = json.loads(Path("reports.json").read_text())
    assert not any("hook" in gap["what"] for report in reports.values() for gap in report["unwatched"])
    return {name: next(iter(report["findings"]), None) for name, report in reports.items()}


def batch_of(finding):
    return load_file(Path(finding["reproducer"]).with_name("batch.safetensors"))


def terminal(name):
    outcome = command("explain", name)
    return outcome.stdout + outcome.stderr


def test_hugging_face():
    found = findings("""
    import datasets, safetensors.torch, tokenizers, transformers as hf, trl
    config = hf.LlamaConfig(vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
                            num_attention_heads=2, rms_norm_eps=0.0, pad_token_id=0)
    ids = torch.randint(2, 32, (24, 5))
    data = [dict(input_ids=row, labels=row.clone(), attention_mask=torch.ones_like(row)) for row in ids]
    options = dict(output_dir="out", per_device_train_batch_size=3, gradient_accumulation_steps=2,
                   logging_steps=1, logging_nan_inf_filter=False, save_steps=2, disable_tqdm=True,
                   use_cpu=True, report_to=[])
    def train(steps, resume=None):
        arguments = hf.TrainingArguments(max_steps=steps, **options)
        trainer = hf.Trainer(hf.LlamaForCausalLM(config), arguments, train_dataset=data)
        trainer.train(resume)
        json.dump(trainer.state.log_history, open("log.json", "w"))
    case("healthy", lambda: train(2))
    order = []
    class Noting(list):
        def __getitem__(self, index):
            order.append(index)
            return super().__getitem__(index)
    data = Noting(data)
    train(4, "out/checkpoint-2")
    guilty = order[-2]
    ids[guilty, 2] = 0  # the padding's embedding is 0, and the norm has no eps
    case("resumed", lambda: train(4, "out/checkpoint-2"))
    json.dump([guilty, ids[guilty].tolist()], open("guilty.json", "w"))

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(32)}, "1"))
    def tune():
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
        arguments = trl.SFTConfig(max_steps=4, bf16=False, **{**options, "output_dir": "tuned"})
        rows = datasets.Dataset.from_dict({"input_ids": ids.tolist()})
        trainer = trl.SFTTrainer(hf.LlamaForCausalLM(config), arguments, train_dataset=rows,
                                 processing_class=tokenizer)
        trainer.train()
        json.dump(trainer.state.log_history, open("tuned.json", "w"))
    case("trl", tune)

    file = "out/checkpoint-2/model.safetensors"
    weights = {key: value.clone() for key, value in safetensors.torch.load_file(file).items()}
    weights["model.layers.0.mlp.up_proj.weight"][1, 2] = math.nan
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    load = lambda: hf.LlamaForCausalLM.from_pretrained("out/checkpoint-2")
    case("loaded", lambda: load()(ids[:1], labels=ids[:1]).loss.item())
    case("reloaded", lambda: train(3, "out/checkpoint-2"))
    """)
    assert found["healthy"] is None
    guilty, tokens = json.loads(Path("guilty.json").read_text())
    resumed = found["resumed"]
    assert (resumed["step"], resumed["chart_step"]) == (1, 4)
    assert (resumed["rows"], resumed["dataset_indices"]) == ([1], [guilty])
    batch = batch_of(resumed)
    assert batch["input_ids"][1].tolist() == tokens
    assert batch["labels"][1, 3:].tolist() == tokens[3:]
    text = terminal("resumed")
    assert "at step 4\n" in text and f"row 1 of the batch (dataset index {guilty})" in text
    born, caller = (
        next(line for line in text.splitlines() if f"  {word} " in line) for word in ("born", "from")
    )
    assert "modeling_llama.py:" in born and "rsqrt" in born and "model.layers.0.input_layernorm" in born
    assert "trainer.train(resume)" in caller

    log = json.loads(Path("tuned.json").read_text())
    assert found["trl"]["chart_step"] == next(
        row["step"] for row in log if row["grad_norm"] != row["grad_norm"]
    )
    assert found["trl"]["dataset_indices"] == [guilty]
    for name in "loaded", "reloaded":
        birth = found[name]["birth"]
        assert birth["file"].endswith("checkpoint-2/model.safetensors")
        assert (
            birth["key"] == "model.layers.0.mlp.up_proj.weight" and birth["key"] in found[name]["explanation"]
        )


def test_lightning_and_accelerate():
    found = findings("""
    import accelerate, lightning
    from torch.utils.data import DataLoader, TensorDataset
    x, y = torch.rand(16, 3) + 1, torch.rand(16, 1)
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)
        def forward(self, features):
            return self.layer(features)
        def training_step(self, batch, _):
            loss = nn.functional.mse_loss(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    def fit(epochs, resume=None):
        trainer = lightning.Trainer(max_epochs=epochs, log_every_n_steps=1, accelerator="cpu",
                                    enable_progress_bar=False,
                                    logger=lightning.pytorch.loggers.CSVLogger(".", "logs", epochs))
        trainer.fit(Model(), DataLoader(TensorDataset(x, y), 4), ckpt_path=resume)
        trainer.save_checkpoint(f"{epochs}.ckpt")
    fit(1)
    saved = torch.load("1.ckpt")
    saved["optimizer_states"][0]["state"][0]["exp_avg"][0, 1] = math.nan
    torch.save(saved, "bad.ckpt")
    case("state", lambda: fit(3, "bad.ckpt"))
    x[9, 1] = math.nan
    case("lightning", lambda: fit(2, "1.ckpt"))

    def loop(count):
        accelerator, model = accelerate.Accelerator(cpu=True), Model()
        loader = DataLoader(TensorDataset(x, y), 4)
        model, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), loader)
        for done, (features, target) in enumerate(loader):
            accelerator.backward((model(features) - target).square().mean())
            optimizer.step()
            accelerator.log({}, step=count(done))
    case("accelerate", lambda: loop(lambda done: 501 + done))
    case("tokens", lambda: loop(lambda done: 12 * done))
    """)
    rows = [line.split(",") for line in Path("logs/version_2/metrics.csv").read_text().splitlines()]
    logged = next(int(row[rows[0].index("step")]) for row in rows if "nan" in row)
    assert (found["lightning"]["step"], found["lightning"]["chart_step"]) == (2, logged) == (2, 6)
    assert (found["lightning"]["rows"], found["lightning"]["dataset_indices"]) == ([1], [9])
    assert batch_of(found["lightning"])["features"].shape == (4, 3)
    birth = found["state"]["birth"]
    assert (Path(birth["file"]).name, birth["key"]) == ("bad.ckpt", "optimizer_states.0.state.0.exp_avg")
    assert found["accelerate"]["harm"].endswith("at step 503") and found["accelerate"]["dataset_indices"] == [
        9
    ]
    assert found["tokens"]["chart_step"] is None


def test_a_loader_keeps_its_order_and_names_the_rows_of_a_spike():
    found = findings("""
    from torch.utils.data import DataLoader, TensorDataset
    def train(workers, bad, steps):
        torch.manual_seed(0)
        x = torch.randn(1600, 4)
        y = x.sum(1, keepdim=True) + 0.1 * torch.randn(1600, 1)
        order = torch.Generator().manual_seed(1)
        data = TensorDataset(x, y, torch.arange(1600))
        loader = DataLoader(data, 8, True, num_workers=workers, generator=order)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        if bad is not None:
            y[guilty] = bad
        seen.append([])
        for _, (features, target, indices) in zip(range(steps), loader):
            optimizer.zero_grad()
            (model(features * 1.0) - target).square().mean().backward()
            optimizer.step()
            seen[-1] += indices.tolist()
        seen[-1] += [torch.rand(()).item(), torch.rand((), generator=order).item()]
    seen = []
    train(0, None, 200)
    guilty = seen[0][150 * 8 + 5]
    case("spike", lambda: train(0, 1e4, 200))
    assert seen[1] == seen[0]
    guilty, spiked = seen[0][3 * 8 + 2], guilty
    case("workers", lambda: train(2, 1e30, 5))
    assert seen[2][:40] == seen[0][:40]
    json.dump([spiked, guilty], open("guilty.json", "w"))
    """)
    spiked, guilty = json.loads(Path("guilty.json").read_text())
    spike = found["spike"]
    assert (spike["cause"], spike["rows"], spike["dataset_indices"]) == ("loss-spike", [5], [spiked])
    assert (found["workers"]["rows"], found["workers"]["dataset_indices"]) == ([2], [guilty])


@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_keras(backend):
    found = findings(
        """
    import h5py, keras
    def made():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model
    x, y = np.ones((16, 3), "float32"), np.ones((16, 1), "float32")
    made().save_weights("bad.weights.h5")
    with h5py.File("bad.weights.h5", "r+") as file:
        file["layers/dense/vars/0"][1, 0] = np.nan
    def load():
        model = made()
        model.load_weights("bad.weights.h5")
        model.predict_on_batch(x)
    case("loaded", load)
    x[9] = 1e30
    case("resumed", lambda: made().fit(x, y, 4, epochs=6, initial_epoch=5, shuffle=False, verbose=0))
    """,
        framework=backend,
        prelude=f"import os, numpy as np; os.environ['KERAS_BACKEND'] = '{backend}'\n",
    )
    assert (found["resumed"]["step"], found["resumed"]["chart_step"]) == (2, 23)
    if backend != "jax":  # which first sees a weight when it is used
        birth = found["loaded"]["birth"]
        assert (birth["file"], birth["key"]) == ("bad.weights.h5", "layers/dense/vars/0")


def test_a_place_in_a_notebook():
    found = findings("""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), ipython_dir=".")
    def cells():
        for cell in "import torch", "def root(x):\\n    return x.sqrt()", "root(-torch.ones(())).item()":
            shell.run_cell(cell, store_history=True).raise_error()
    case("cells", cells)
    """)
    assert [(frame["file"], frame["line"]) for frame in found["cells"]["stack"][:2]] == [
        ("<cell 2>", 2),
        ("<cell 3>", 1),
    ]
    assert "cell 2, line 2  return x.sqrt()" in terminal("cells")
