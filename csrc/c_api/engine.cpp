#include <algorithm>

#include "c_api/boundary.h"
#include "c_api/options.h"

using namespace reasoning_core;
using namespace reasoning_core::c_api;

namespace {

template <class Handle>
auto& engine_of(Handle* handle) {
  return required(handle, "engine")->engine;
}

std::string namespace_of(const char* name) { return name ? name : ""; }

UpdateOptions update_to(std::int32_t version) {
  return {.version = version == RC_UNSET ? std::nullopt : std::optional(version)};
}

}  // namespace

rc_status rc_engine_load(const char* folder, const rc_engine_options* options, rc_engine** engine) {
  return give(engine, [&] {
    const Loading loading = from_c(options);
    auto loaded = std::make_unique<rc_engine>(required(folder, "folder"), loading.options);
    if (const EngineInfo info = loaded->engine.info(); loading.log) {
      loading.log(RC_LOG_INFO,
                  concat("loaded ", info.architecture, " from ", folder, " on ", info.device,
                         ", with the arithmetic id ", info.arithmetic_id));
    }
    return loaded.release();
  });
}

void rc_engine_free(rc_engine* engine) { delete engine; }

rc_status rc_engine_info(const rc_engine* engine, rc_info* info, size_t size) {
  return guarded([&] {
    const EngineInfo now = engine_of(engine).info();
    const rc_info ours = to_c(now, engine->texts);
    copy_out(&ours, sizeof ours, info, size);
  });
}

rc_status rc_engine_stats(const rc_engine* engine, rc_stats* stats, size_t size) {
  return guarded([&] {
    const rc_stats ours = to_c(engine_of(engine).stats());
    copy_out(&ours, sizeof ours, stats, size);
  });
}

rc_status rc_engine_detokenize(const rc_engine* engine, const rc_token* tokens, size_t count,
                               char* text, size_t capacity, size_t* bytes) {
  return guarded([&] {
    const std::string whole = engine_of(engine).detokenize(list_of(tokens, count, "tokens"));
    if (capacity > 0) text[whole.copy(required(text, "text"), capacity - 1)] = '\0';
    if (bytes) *bytes = whole.size();
  });
}

rc_status rc_engine_generate(rc_engine* engine, const rc_token* prompt, size_t count,
                             const rc_run_options* options, const char* cache_namespace,
                             rc_run** run) {
  return give(run, [&] {
    const Sampling sampling = from_c(options, engine_of(engine));
    const auto tokens = list_of(prompt, count, "prompt");
    const Prompt request{{tokens.begin(), tokens.end()}, sampling.index};
    return new rc_run(
        engine->engine.generate({&request, 1}, sampling.options, namespace_of(cache_namespace))
            .front());
  });
}

rc_status rc_engine_open_tree(rc_engine* engine, const rc_token* prompt, size_t count,
                              const char* cache_namespace, int32_t priority, rc_run** run) {
  return give(run, [&] {
    return new rc_run(engine_of(engine).open_tree(list_of(prompt, count, "prompt"),
                                                  namespace_of(cache_namespace), priority));
  });
}

rc_status rc_engine_prefill(rc_engine* engine, const rc_token* prompt, size_t count,
                            const char* cache_namespace, int32_t priority, rc_run** run) {
  return give(run, [&] {
    return new rc_run(engine_of(engine).prefill(list_of(prompt, count, "prompt"),
                                                namespace_of(cache_namespace), priority));
  });
}

rc_status rc_engine_expand(rc_engine* engine, const rc_node* node, size_t count,
                           const rc_run_options* options, rc_run** runs) {
  return guarded([&] {
    const auto places = list_of(runs, count, "runs");
    std::ranges::fill(places, nullptr);
    const Sampling sampling = from_c(options, engine_of(engine));
    give_each(places,
              engine->engine.expand({&required(node, "node")->node, 1}, static_cast<int>(count),
                                    sampling.options, sampling.index));
  });
}

rc_status rc_engine_load_tree(rc_engine* engine, const char* path, rc_node** root) {
  return give(
      root, [&] { return new rc_node{engine_of(engine).load_tree(required(path, "path")).root}; });
}

rc_status rc_engine_set_quota(rc_engine* engine, const char* cache_namespace, int64_t tokens) {
  return guarded(
      [&] { engine_of(engine).set_quota(namespace_of(cache_namespace), unless_unset(tokens)); });
}

rc_status rc_engine_quota(const rc_engine* engine, const char* cache_namespace, int64_t* tokens) {
  return guarded([&] {
    *required(tokens, "tokens") =
        engine_of(engine).quota(namespace_of(cache_namespace)).value_or(RC_UNSET);
  });
}

rc_status rc_engine_clear_cache(rc_engine* engine) {
  return guarded([&] { engine_of(engine).clear_cache(); });
}

rc_status rc_engine_update_from_folder(rc_engine* engine, const char* folder, int32_t version) {
  return guarded(
      [&] { engine_of(engine).update_weights(required(folder, "folder"), update_to(version)); });
}

rc_status rc_engine_update_weights(rc_engine* engine, const rc_tensor* tensors, size_t count,
                                   int32_t version) {
  return guarded([&] {
    std::vector<NamedTensor> named;
    for (const rc_tensor& tensor : list_of(tensors, count, "tensors"))
      named.push_back({required(tensor.name, "a tensor's name"), tensor.dl_tensor});
    engine_of(engine).update_weights(named, update_to(version));
  });
}

rc_status rc_engine_pause(rc_engine* engine) {
  return guarded([&] { engine_of(engine).pause(); });
}

rc_status rc_engine_resume(rc_engine* engine) {
  return guarded([&] { engine_of(engine).resume(); });
}

rc_status rc_engine_sleep(rc_engine* engine, int32_t keep_weights) {
  return guarded([&] { engine_of(engine).sleep(keep_weights != 0); });
}

rc_status rc_engine_wake(rc_engine* engine) {
  return guarded([&] { engine_of(engine).wake(); });
}
