"""Small checkpoints, written by transformers, for the tests to load."""

import itertools
import json
import math

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REASONER = "HuggingFaceTB/SmolLM3-3B"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SPECIAL = ["<unk>", "<s>", "</s>", "<|a|>", "<|b|>"]
WRAP_UP = "\n\nI have to stop thinking here, so I will give my answer now, briefly.\n"
BOS, EOS = 1, 2
TOKENIZER_SIZE = len(SPECIAL) + 256
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|a|>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|a|>assistant: {% if think %}<think>\n{% endif %}{% endif %}"
)


def write_tokenizer(folder, extra_tokens=(), special_tokens=()):
    """One token a byte. It adds a BOS, and so does its template."""
    names = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(list(extra_tokens))
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def random_model(family="llama", **settings):
    """Weights so large that attention is sharp, and every bias and norm matters."""
    config = transformers.AutoConfig.for_model(
        family,
        **{
            "vocab_size": TOKENIZER_SIZE,
            "hidden_size": 64,
            "intermediate_size": 100,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 8192,
            "bos_token_id": BOS,
            "eos_token_id": None,
            "pad_token_id": None,
            **settings,
        },
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.6, 1.6)
        else:
            weight.data.normal_(0, 0.5 if "bias" in name else 1.3 * weight.shape[-1] ** -0.5)
    for name, bias in model.named_buffers():
        if name.endswith("correction_bias"):
            bias.normal_(0, 0.2)
    return model


def changed(model, seed=1):
    """Moves every parameter a little, in place, as a step of training would."""
    noise = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data *= 1 + 0.2 * torch.randn(weight.shape, generator=noise)
    return model


def save(model, folder, dtype=torch.float32, **options):
    model.to(dtype).save_pretrained(folder, **options)
    write_tokenizer(folder)
    return folder


def save_chain(folder, follows):
    """A model whose next piece depends on the last alone: {piece: {next piece: chance}}.

    "" stands for any other token, and None for the end, which follows a piece that is not listed.
    """
    pieces = [piece for piece in dict.fromkeys(itertools.chain(*follows.values())) if piece]
    ids = {piece: TOKENIZER_SIZE + i for i, piece in enumerate(pieces)} | {None: EOS}
    model = random_model(vocab_size=TOKENIZER_SIZE + len(pieces), hidden_size=64)
    for name, weight in model.named_parameters():
        weight.data.fill_(1 if "norm" in name else 0)
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    embedding[:TOKENIZER_SIZE, 0] = 1
    for state, piece in enumerate(["", *pieces]):
        if piece:
            embedding[ids[piece], state] = 1
        for after, chance in follows.get(piece, {None: 1}).items():
            head[ids[after], state] = (30 + math.log(chance)) / 8  # The norm makes a state 8.
    save(model, folder)
    write_tokenizer(folder, pieces)
    edit_json(folder / "generation_config.json", do_sample=True)
    return folder


def save_reciter(folder, pieces):
    """A model that, after any other token, writes `pieces` in order and then ends."""
    return save_chain(folder, {a: {b: 1} for a, b in itertools.pairwise(["", *pieces])})


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: one.contiguous() for name, one in tensors.items()}, path, {"format": "pt"})


def edit_json(path, remove=(), **changes):
    contents = json.loads(path.read_text()) if path.exists() else {}
    for key in remove:
        contents.pop(key, None)
    path.write_text(json.dumps(contents | changes))


def reference_logprobs(folder, ids):
    """[position, token], from transformers in float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1).numpy()
