"""A model that says whatever a test wants, token by token, through the whole engine."""

import torch
from checkpoints import TOKENIZER_SIZE, random_model, save

import reasoning_core as rc
from reasoning_core._model import ChatIds

_BITS = 9


def save_parrot(folder, distance):
    """Its next token is the one that stands `distance` tokens before that one.

    Its one head has constant queries and keys, so RoPE alone decides where it looks.
    """
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = random_model(vocab_size=TOKENIZER_SIZE + 32, max_position_embeddings=2**15, **shape)
    for name, weight in model.named_parameters():
        weight.data.fill_(1 if "norm" in name else 0)
    codes = (torch.arange(TOKENIZER_SIZE + 32)[:, None] >> torch.arange(_BITS) & 1) * 2.0 - 1
    model.model.embed_tokens.weight.data[:, :_BITS] = codes
    model.model.embed_tokens.weight.data[:, _BITS] = 1
    attention = model.model.layers[0].self_attn
    angles = -(distance - 1) * model.model.rotary_emb.inv_freq.double()
    attention.q_proj.weight.data[:, _BITS] = 30 * torch.cat([angles.cos(), angles.sin()])
    attention.k_proj.weight.data[:32, _BITS] = 1
    attention.v_proj.weight.data[:_BITS, :_BITS] = torch.eye(_BITS)
    attention.o_proj.weight.data[32 : 32 + _BITS, :_BITS] = torch.eye(_BITS)
    model.lm_head.weight.data[:, 32 : 32 + _BITS] = 8 * codes
    return save(model, folder)


class Parrot(rc.Generator):
    """It hides a script at the start of each chat's prompt, where the model will copy it from."""

    def __init__(self, folder, family, distance=4096):
        super().__init__(
            family.write_files(save_parrot(folder, distance)), threads=1, speculation="off"
        )
        self.family, self._distance = family, distance
        self._script, self._hidden = [], []
        self.prompts = []
        self._chat_ids, self._model.chat_ids = self._model.chat_ids, self._with_script

    def will_say(self, text):
        """Sets the reply to the chats that follow."""
        self._script = self.tokenize(text, continuation=True) if isinstance(text, str) else text
        return self

    def keep_start(self):
        """Later prompts start as the last one did, so that they can share its KV."""
        self._script = None

    def prompt_for(self, ids, history=0):
        if self._script is not None:
            padding = self._distance - len(self._script) - len(ids)
            assert padding >= 0
            self._hidden = self._script + self.tokenize(".", continuation=True) * padding
        prompt = ChatIds(self._hidden + ids)
        prompt.history = len(self._hidden) + history
        return prompt

    def _with_script(self, messages, options, most, earlier=None):
        ids = self._chat_ids(messages, options, most, earlier)
        # The server tries the template out with a question mark.
        if earlier or messages[-1]["content"] == "?":
            return ids
        self.prompts.append(self.detokenize(ids))
        return self.prompt_for(ids, ids.history)
