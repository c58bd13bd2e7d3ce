"""Advice for users who pass an option of another engine, keyed by that option's name."""

from collections.abc import Mapping

_BY_ADVICE = {
    "Use max_tokens.": "max_new_tokens max_length max_completion_tokens num_predict n_predict",
    "Use stop.": "stop_strings stop_sequences stop_words",
    "Use keep_stop.": "include_stop_str_in_output no_stop_trim",
    "Use keep_special_tokens.": "skip_special_tokens",
    "Use stop_token_ids.": "eos_token_id",
    "Use top_logprobs. Each token's own is always in logprobs.": "logprobs",
    "Sampling is the default, and temperature=0 is greedy.": "do_sample",
    "Use tree(prompt).root.expand(n), or a strategy such as search.Vote(n).": (
        "n num_return_sequences"
    ),
    "Use search.solve() with search.Beam or search.BestOfN.": "num_beams best_of use_beam_search",
    "Use stream().": "stream streamer",
    'Put {"role": "system", "content": ...} first in the messages.': "system system_prompt",
    "Use json_schema.": "response_format guided_json",
    'Use chat_template_kwargs={"enable_thinking": ...}.': "enable_thinking",
    "Put it in chat_template.jinja, in the model's folder.": "chat_template",
    "Use thinking=rc.Thinking(budget=...).": "thinking_budget thinking_token_budget",
    'Weights keep their precision, unless the Generator has weights="int8" or "int4".': (
        "dtype torch_dtype quantization load_in_8bit load_in_4bit"
    ),
    'Give the Generator such as kv_cache="8GiB".': "gpu_memory_utilization mem_fraction_static",
    "The context is the model's own, and kv_cache sets the memory.": "max_model_len n_ctx",
    "No code from a model is ever run.": "trust_remote_code",
    "Fetch it with `hf download --revision`, and give the folder.": "revision",
    "Run `hf auth login`, or set HF_TOKEN.": "token",
}
ADVICE: Mapping[str, str] = {
    name: advice for advice, names in _BY_ADVICE.items() for name in names.split()
}
