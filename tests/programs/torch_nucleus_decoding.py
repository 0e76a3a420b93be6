"""Sample continuations of left-padded prompts from a tiny Qwen2."""
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

torch.manual_seed(0)
config = Qwen2Config(
    vocab_size=48, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    num_key_value_heads=1, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)
model = Qwen2ForCausalLM(config).eval()
prompts = torch.tensor([[0, 0, 1, 17, 9], [1, 30, 5, 22, 41]])

result = model.generate(
    prompts, attention_mask=prompts != 0, max_new_tokens=6, min_new_tokens=4, do_sample=True, temperature=0.7,
    top_k=12, top_p=0.8, min_p=0.05, repetition_penalty=1.2, no_repeat_ngram_size=2, bad_words_ids=[[7], [8, 9]],
    renormalize_logits=True, output_scores=True, return_dict_in_generate=True,
)
scores = model.compute_transition_scores(result.sequences, result.scores)
print("final output", result.sequences.tolist(), scores[:, :4].sum().item())
