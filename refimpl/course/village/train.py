"""Train the tiny models. It needs transformers and PyTorch 2.9 or later, from the `peers` extra, and no GPU.

python -m refimpl.course.village.train qwen gemma laguna

A model starts on short stories, and moves to longer ones once it answers nearly every question. Its accuracy lies flat
at first and then jumps, when the first layer learns to pass a job on to its deed, and the second to look for it there.
"""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from refimpl.checkpoints.config import FULL, LINEAR, SLIDING
from refimpl.course.village.stories import DEEDS, END, JOBS, UNKNOWN, WORDS, fact, question, weather

IDS = {word: id_ for id_, word in enumerate(WORDS)}
TOKENS_PER_STEP, MOST_STEPS, LAST_STEPS = 2048, 3000, 150
STAGES = [(64, 0.0), (128, 0.2), (256, 0.4), (512, 0.6), (1024, 0.7)]  # a story's words, and the most that are weather
LEAST_FACTS = 7  # before any is asked for. With fewer, guessing among the deeds pays too well, and learning stalls

FAR = {"rope_theta": 1e6, "partial_rotary_factor": 0.25}  # most of a head is not turned, so it matches at any distance
NEAR = {"rope_type": "default", "rope_theta": 100.0}
COMMON = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "initializer_range": 0.05,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": IDS[END],
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
}
WINDOWED = {"layer_types": [SLIDING, FULL], "sliding_window": 4, "intermediate_size": 64}
CONFIGS: dict[str, dict[str, Any]] = {
    "qwen": EXPERTS
    | {
        "model_type": "qwen3_5_moe_text",
        "layer_types": [LINEAR, FULL],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "rope_parameters": FAR | {"rope_type": "default", "mrope_section": [2, 1, 1]},
    },
    "gemma": WINDOWED
    | {
        "model_type": "gemma4_text",
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
        "rope_parameters": {FULL: FAR | {"rope_type": "proportional"}, SLIDING: NEAR},
    },
    "laguna": EXPERTS
    | WINDOWED
    | {
        "model_type": "laguna",
        "mlp_layer_types": ["dense", "sparse"],
        "gating": "per-head",
        "rope_parameters": {FULL: FAR | {"rope_type": "default"}, SLIDING: NEAR | {"partial_rotary_factor": 1.0}},
    },
}


def story(rng: random.Random, length: int, weathery: float) -> tuple[list[int], list[bool]]:
    """The ids, and which of them are answers: deeds that were told before."""
    deeds: dict[str, str] = {}
    jobs, words, answers = rng.sample(JOBS, rng.randint(LEAST_FACTS, min(length // 9, 40))), list[str](), set()
    while len(words) < length:
        if rng.random() < weathery:
            words += weather(rng)
        elif jobs and (len(deeds) < LEAST_FACTS or rng.random() < 0.6):
            deeds[job := jobs.pop()] = rng.choice(DEEDS)
            words += fact(job, deeds[job])
        else:
            job, is_asked = rng.choice(list(deeds)), rng.random() < weathery
            words += question(job) * is_asked
            answers.add(len(words) + 2)
            words += fact(job, deeds[job]) + [END] * is_asked
    return [IDS[word] for word in words[:length]], [position in answers for position in range(length)]


def loss_and_accuracy(model: Any, stories: list[tuple[list[int], list[bool]]]) -> tuple[Any, float]:
    """The loss on every next word, and again on the answers alone, which are few."""
    ids, is_answer = (torch.tensor(column) for column in zip(*stories, strict=True))
    logits, wanted, is_answer = model(ids, use_cache=False).logits[:, :-1], ids[:, 1:], is_answer[:, 1:]
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), wanted, reduction="none")
    return losses.mean() + losses[is_answer].mean(), (logits.argmax(-1) == wanted)[is_answer].float().mean().item()


def untrained(name: str) -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**COMMON | CONFIGS[name]))
    for tensor_name, tensor in model.state_dict().items():
        if tensor_name.endswith("A_log"):  # by default, every head of DeltaNet would forget all after one token
            tensor[:] = torch.tensor([0.03, 0.1, 0.3, 3.0]).log()
    return model


def optimisers_for(model: Any) -> list[Any]:
    """Muon for the layers' matrices, and AdamW for the rest. With AdamW alone, Laguna never leaves the flat stretch."""
    matrices, others = list[Any](), list[Any]()
    for name, tensor in model.named_parameters():
        (matrices if "layers" in name and tensor.ndim == 2 and min(tensor.shape) > 8 else others).append(tensor)
    return [
        torch.optim.Muon(matrices, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, weight_decay=0.01, betas=(0.9, 0.98)),
    ]


def train(name: str) -> Any:
    model, rng = untrained(name), random.Random(0)
    optimisers = optimisers_for(model)
    stage, accuracy, last, started = 0, 0.0, MOST_STEPS, time.process_time()
    for step in range(MOST_STEPS):
        length, weathery = STAGES[stage]
        stories = [story(rng, length, weathery * rng.random() ** 0.5) for _ in range(TOKENS_PER_STEP // length)]
        loss, right = loss_and_accuracy(model, stories)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 40, (last - step) / LAST_STEPS, 1)
            optimiser.step()

        accuracy += 0.1 * (right - accuracy)
        if step % 50 == 0 or step + 1 == last:
            print(f"{name}: step {step}, {time.process_time() - started:.0f} s, {length} words, {accuracy:.0%} right")
        if step + 1 == last:
            break
        if accuracy > 0.93 and stage + 1 < len(STAGES):
            stage, accuracy = stage + 1, 0.0
        elif accuracy > 0.93:
            last = min(last, step + LAST_STEPS)
    return model


def save(model: Any, folder: Path) -> None:
    """A checkpoint as publishers ship them, with a tokenizer that has one token for each word."""
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(IDS, unk_token=UNKNOWN))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"eos_token": END, "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or CONFIGS:
        save(train(name), Path(__file__).parent / name)
