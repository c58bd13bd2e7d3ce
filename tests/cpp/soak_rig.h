// The soak tests use this rig to run a tiny real model with every cache tier and every drafter,
// while faults are injected at random.
#pragma once

#include <atomic>
#include <chrono>
#include <numeric>
#include <thread>

#include "charged.h"
#include "conformance.h"
#include "memory_store.h"
#include "model/eagle.h"

namespace reasoning_core::test {

// The tests bias sampling towards this many of the first token ids, so that paths coincide, loops
// form and drafts are accepted.
constexpr int kLikelyTokens = 4;

// Makes a backend with so many slots on the device and on the host, and with staging slots.
using MakeTiered = std::unique_ptr<Backend> (*)(const ModelSpec&, const Weights&,
                                                const EngineOptions&, int device_pages,
                                                int host_pages);

// On a FlakyDisk, one operation in 30 fails, and one read in 30 returns a flipped bit.
class FlakyDisk final : public FileSystem {
 public:
  void run(Ring* ring, std::span<Io> batch, const OverlappedWork& meanwhile) override {
    FileSystem::run(ring, batch, meanwhile);
    for (Io& io : batch) {
      const unsigned turn = turns_++ % 30;
      if (turn == 0) io.error = io.write ? ENOSPC : EIO;
      if (turn == 15 && !io.write) io.bytes.back() ^= std::byte{1};
    }
  }

 private:
  std::atomic<unsigned> turns_ = 1;
};

// A FlakyStore has a thread that disturbs a MemoryStore every few milliseconds. It makes the store
// freeze, fail or recover, and damages or deletes a value.
class FlakyStore {
 public:
  explicit FlakyStore(unsigned seed)
      : thread_([this, seed](const std::stop_token& stop) {
          for (std::mt19937 random(seed); !stop.stop_requested();) {
            store->change([&](MemoryStore::Values& values) { disturb(values, random); });
            std::this_thread::sleep_for(std::chrono::milliseconds(below(random, 25)));
          }
        }) {}

  std::shared_ptr<MemoryStore> store = std::make_shared<MemoryStore>();

 private:
  void disturb(MemoryStore::Values& values, std::mt19937& random) {
    const auto sometimes = [&] {
      return [bad = below(random, 40)](MemoryStore::Call call) {
        return static_cast<int>(call) == bad;
      };
    };
    store->freezes = sometimes();
    store->fails = sometimes();
    if (values.empty()) return;
    const auto victim = std::next(values.begin(), below(random, count_of(values)));
    if (below(random, 2) == 0) {
      values.erase(victim);
    } else {
      victim->second[below(random, count_of(victim->second))] ^= std::byte{1};
    }
  }

  std::jthread thread_;
};

enum class Layers : std::uint8_t { kDense, kMixture, kRecurrent, kWindowed, kRecurrentAndWindowed };

// A SoakRig starts engines one after another, each with different random settings, on the same disk
// cache and the same remote store.
class SoakRig {
 public:
  SoakRig(unsigned seed, Layers layers, MakeTiered make)
      : make_(make), random_(seed), remote_(seed) {
    if (layers == Layers::kMixture) model_.make_mixture();
    if (layers == Layers::kWindowed) {
      model_.spec.layers[1].mixer = tiny_windowed(2, 1, 8, 20 + below(random_, 80));
      model_.set_layers(model_.spec.layers);
    } else if (layers >= Layers::kRecurrent) {
      model_.make_hybrid(layers == Layers::kRecurrentAndWindowed);
    }
    model_.options.kv_dtype = seed % 4 == 3 ? Precision::kInt8 : Precision::kAuto;
    model_.options.weights = static_cast<Precision>(seed % 3);
    model_.options.threads = 1;
    model_.options.kv_cache_bytes = std::size_t{64} << 20;
    model_.options.on_warning = [](const std::string&) {};
    other_weights_ = find_weights(
        model_.spec, RandomTensors(seed + 100, seed % 5 == 0 ? DType::kF32 : DType::kBf16));
    parts_ = make_(model_.spec, model_.weights, model_.options, 512, 0)->info().parts;
  }

  const ModelSpec& spec() const { return model_.spec; }

  // The rig has two sets of weights. The first has the even versions, and the second the odd ones.
  const Weights& weights(int version) const {
    return version % 2 == 0 ? model_.weights : other_weights_;
  }
  void update(EngineCore& core, int version) const {
    core.replace_weights({.weights = &weights(version),
                          .fingerprint = {static_cast<std::uint8_t>(version % 2)},
                          .version = version});
  }

  // Starts a reference engine, which has ample KV memory, no lower tiers and no drafter.
  std::shared_ptr<EngineCore> start_plain(int version = 0) const {
    return EngineCore::create(
        description(version),
        make_(model_.spec, weights(version), model_.options, 512 * (1 + parts_.spare_slots()), 0),
        model_.options);
  }

  // Starts an engine with random tiers and drafters, and with little more KV memory than a path of
  // `longest_pages` pages needs.
  std::shared_ptr<EngineCore> start_tight(int longest_pages) {
    EngineOptions options = model_.options;
    options.threads = 1 + below(random_, 2);
    options.prefill_chunk = 1 + below(random_, 90);
    options.max_batch = 1 + below(random_, 16);
    const int host = below(random_, 2) * (longest_pages / 2 + below(random_, 20));
    const int device =
        std::max(slots_for(4), slots_for(longest_pages) - host) + below(random_, slots_for(12));
    const auto time = std::make_shared<double>();
    auto backend = std::make_unique<Charged>(
        make_(model_.spec, model_.weights, options, device, host), time, 1);
    auto storage = storage_for(*backend);
    return EngineCore::create(description(), std::move(backend), options, std::move(storage),
                              drafters(time));
  }

 private:
  int slots_for(int pages) const { return parts_.slots_for(pages) + parts_.spare_slots(); }

  ModelDescription description(int version = 0) const {
    return {model_.spec,
            byte_vocabulary(model_.spec.vocab_size),
            {},
            {weights(version).final_norm.floats(), model_.spec.layer_count(),
             model_.spec.norm_epsilon}};
  }

  std::unique_ptr<Storage> storage_for(Backend& backend) {
    const Warn& quiet = model_.options.on_warning;
    const std::size_t page_bytes = backend.info().page_bytes;
    auto storage = open_storage(backend);
    if (below(random_, 4) > 0) {
      storage->connect_disk(
          backend,
          std::make_unique<DiskStore>(
              folder_.path, (8 + below(random_, 100 + 10 * parts_.spare_slots())) * page_bytes,
              page_bytes, std::make_shared<FlakyDisk>(), quiet),
          {});
    }
    if (below(random_, 4) > 0) {
      // This clock runs a hundred times as fast as real time, so that the engine gives up on the
      // store and retries it many times.
      const auto clock = [] {
        const auto now = std::chrono::steady_clock::now().time_since_epoch();
        return 100 * std::chrono::duration<double>(now).count();
      };
      storage->connect_remote(backend, remote_.store, {}, {1, 1, clock, quiet}, quiet);
    }
    return storage;
  }

  draft::Drafters drafters(const std::shared_ptr<double>& time) {
    draft::Drafters drafters{.clock = [time] { return *time; }};
    if (below(random_, 2) == 0) drafters.suffix = std::make_unique<draft::SuffixDrafter>(1 << 20);
    const int kind = below(random_, 3);
    if (kind == 0) return drafters;
    const ModelSpec& spec = model_.spec;
    EagleHead own{spec, model_.weights, {}, std::vector<Token>(spec.vocab_size, kNoToken)};
    std::iota(own.target_ids.begin(), own.target_ids.begin() + kLikelyTokens, 0);
    if (kind == 2 && spec.layers.front().experts()) {
      const MtpHead head = model_.random_mtp_head();
      own.spec = head.spec;
      own.weights = head.weights;
      drafters.features = std::make_unique<draft::FeatureStore>(std::vector{spec.layer_count()},
                                                                spec.hidden_size, 256);
    } else if (kind == 2) {
      EagleConfig config{spec, spec.vocab_size, spec.hidden_size, {}};
      config.spec.layers.resize(1);
      config.spec.vocab_size = kLikelyTokens;
      own = find_eagle_head(config, RandomTensors(2), spec, model_.weights.embedding);
      drafters.features =
          std::make_unique<draft::FeatureStore>(own.feature_layers, spec.hidden_size, 256);
    }
    drafters.model = std::make_unique<draft::DraftModel>(
        std::make_unique<Charged>(make_(own.spec, own.weights, model_.options,
                                        slots_for(4) + below(random_, slots_for(40)), 0),
                                  time, 0.05),
        own.target_ids, 128, drafters.features.get());
    return drafters;
  }

  MakeTiered make_;
  TinyModel model_{24, 2, 1, 8, DType::kBf16, false};
  Weights other_weights_;
  PartSizes parts_;
  std::mt19937 random_;
  TemporaryFolder folder_;
  FlakyStore remote_;
};

}  // namespace reasoning_core::test
