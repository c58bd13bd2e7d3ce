#include <charconv>
#include <cstdio>
#include <span>
#include <string_view>

#include "base/fail.h"
#include "report.h"

namespace reasoning_core::bench {
namespace {

constexpr const char* kUsage = R"(usage: reasoning-bench [MODEL] [WORKLOAD...] [options]

MODEL is a model's folder, or a config.json to fill with random weights.

Workloads (by default, a standard set of each kind):
  prefill:512             a prompt of 512 tokens, until its first token
  decode:4096             one branch at that depth
  decode:2048/16          16 branches that differ from their first token, under a shared prompt
  decode:1024/4x512/4     a tree: 4 children of 512 tokens under the prompt, and 4 under each
  host                    fork, prune and scheduling, with no arithmetic; needs no MODEL
  lengths                 likewise, time and memory as a thought or a tree grows; not by default

Options:
  --threads N   --repeats N   --tokens N (decoded by each branch)   --prefill-chunk N
  --weights int8|int4   --kv-dtype int8   --json
  --layers N (of a config.json, keep only the last N layers, so that the model fits)
)";

int positive(std::string_view option, std::string_view text) {
  int value = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || value < 1) {
    fail(ErrorCode::kArgument, option, " needs a positive number, got \"", text, "\"");
  }
  return value;
}

Precision precision(std::string_view option, std::string_view text) {
  if (text != "auto" && text != "int8" && text != "int4") {
    fail(ErrorCode::kArgument, option, " needs auto, int8 or int4, got \"", text, "\"");
  }
  if (text == "int4") return Precision::kInt4;
  return text == "int8" ? Precision::kInt8 : Precision::kAuto;
}

Settings parse_arguments(std::span<char*> arguments) {
  Settings settings;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view word = arguments[i];
    const auto value = [&] { return std::string_view(++i < arguments.size() ? arguments[i] : ""); };
    if (word == "--json") {
      settings.json = true;
    } else if (word == "--weights") {
      settings.engine.weights = precision(word, value());
    } else if (word == "--kv-dtype") {
      settings.engine.kv_dtype = precision(word, value());
    } else if (word == "--threads") {
      settings.engine.threads = positive(word, value());
    } else if (word == "--prefill-chunk") {
      settings.engine.prefill_chunk = positive(word, value());
    } else if (word == "--layers") {
      settings.layers = positive(word, value());
    } else if (word == "--repeats") {
      settings.repeats = positive(word, value());
    } else if (word == "--tokens") {
      settings.tokens = positive(word, value());
    } else if (word.starts_with('-')) {
      fail(ErrorCode::kArgument, "unknown option ", word, "; see --help");
    } else if (word == "host" || word == "lengths" || !settings.model.empty()) {
      settings.workloads.emplace_back(word);
    } else {
      settings.model = word;
    }
  }
  if (settings.workloads.empty()) {
    settings.workloads = {"decode:16",     "decode:2048",         "decode:4096",
                          "prefill:512",   "decode:128/16",       "decode:2048/16",
                          "decode:128/64", "decode:1024/4x256/4", "host"};
  }
  return settings;
}

void run(Settings settings) {
  const bool with_host = std::erase(settings.workloads, "host") > 0;
  const bool with_lengths = std::erase(settings.workloads, "lengths") > 0;
  EngineInfo info;
  std::vector<ModelResult> model;
  if (!settings.workloads.empty()) {
    if (settings.model.empty()) fail(ErrorCode::kArgument, "no MODEL was given; see --help");
    model = run_model_workloads(settings, info);
  }
  std::vector<HostResult> host;
  if (with_host) host = run_host_workloads();
  if (with_lengths) std::ranges::copy(run_length_workloads(), std::back_inserter(host));
  print_report(info, model, host, settings.json);
}

}  // namespace
}  // namespace reasoning_core::bench

int main(int argc, char** argv) {
  using namespace reasoning_core::bench;
  const std::span arguments(argv + 1, argv + argc);
  if (arguments.empty() || std::ranges::count(arguments, std::string_view("--help")) > 0) {
    std::fputs(kUsage, stdout);
    return 0;
  }
  try {
    run(parse_arguments(arguments));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
