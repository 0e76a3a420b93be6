"""Unmodified programs on pretrained models from the Hugging Face hub."""

import pytest
from harness import assert_blamed, run, sample_of, script, watch

FLAN_T5 = """
    from transformers import AutoTokenizer, T5ForConditionalGeneration
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    model = T5ForConditionalGeneration.from_pretrained("google/flan-t5-small")
    text = "Translate English to German: The house is wonderful, and the garden is full of flowers."
    batch = tokenizer(text, text_target="Das Haus ist wunderbar.", return_tensors="pt")
"""
OVERFLOWING_LAYER = "encoder.block.6.layer.1.DenseReluDense.wo"


def test_flan_t5_cast_to_float16_overflows_and_the_library_clamps_it():
    path = script(FLAN_T5 + "    print(model.half()(**batch).loss.isfinite().item())  # born")
    report = watch(path)
    assert report["stdout"] == "True\n"
    assert_blamed(report, path, "warning", cause="clamped-overflow", op="mm", name=OVERFLOWING_LAYER)


def test_flan_t5_under_float16_autocast_has_no_such_guard():
    path = script(
        FLAN_T5
        + """
    with torch.autocast("cpu", torch.float16):
        loss = model(**batch).loss  # born
    print(loss.item())
    """
    )
    outcome = run(path)
    assert (outcome.status, outcome.stdout) == (1, "nan\n")
    assert_blamed(outcome.report, path, cause="overflow", op="mm", phase="forward", name=OVERFLOWING_LAYER)


TRAIN = """
    import hashlib
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    for _ in range(2):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        print(value.item().hex())
    print([hashlib.md5(weight.detach().numpy()).hexdigest() for weight in model.parameters()])
"""
HEALTHY = {
    "distilgpt2": """
    from transformers import AutoModelForCausalLM, AutoTokenizer
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    batch = tokenizer(["Short.", "A longer sentence about the weather."], padding=True, return_tensors="pt")
    loss = lambda: model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
    """
    + TRAIN,
    "gpt2": """
    from transformers import pipeline
    generate = pipeline("text-generation", "openai-community/gpt2")
    print(generate("The cause of the", max_new_tokens=6, do_sample=True, top_k=20, top_p=0.9))
    print(generate("The cause of the", max_new_tokens=4, num_beams=2, do_sample=False,
                   no_repeat_ngram_size=2))
    """,
    "resnet18": """
    import timm
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    loss = lambda: nn.functional.cross_entropy(model(torch.randn(4, 3, 64, 64)), torch.arange(4))
    """
    + TRAIN,
    "whisper-tiny": """
    from transformers import WhisperForConditionalGeneration, WhisperProcessor
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    audio = np.sin(np.arange(16000) / 9)
    batch = processor(audio=audio, sampling_rate=16000, text="A steady tone.", return_tensors="pt")
    loss = lambda: model(**batch).loss
    """
    + TRAIN,
}


@pytest.mark.parametrize("model", sample_of(list(HEALTHY), 2))
def test_healthy_and_bit_identical(model):
    path = script(HEALTHY[model])
    report = watch(path)
    assert report["verdict"] == "healthy", report
    assert report["stdout"] == watch(path, None)["stdout"]
