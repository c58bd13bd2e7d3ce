#pragma once

#include <algorithm>
#include <cstddef>

#include "backend/page_layout.h"
#include "backend/pool_size.h"
#include "backend/step.h"
#include "model/costs.h"
#include "model/spec.h"

namespace reasoning_core::simulate {

// One simulated worker. Its rates are those that an engine reaches, and not the hardware's peaks.
// The rates and the memory of its GPUs are added up.
struct Machine {
  double flops_per_second = 0;
  double bytes_per_second = 0;
  // Every step takes this long in addition to its arithmetic and its reading.
  double step_seconds = 0;
  double kv_bytes = 0;
  double host_bytes = 0;
  // The bus has this rate in each direction.
  double host_bytes_per_second = 0;
  double disk_bytes = 0;
  double disk_bytes_per_second = 0;
  // Each worker adds this much room to the store that all of them share.
  double remote_bytes = 0;
  // One worker's link has this rate in each direction.
  double remote_bytes_per_second = 0;
  // Each call to the store takes this long in addition to its transfer.
  double remote_seconds = 0;
  // All the links together have this rate. A rate of 0 sets no limit.
  double fabric_bytes_per_second = 0;
  // The model is split across so many GPUs. In an exchange, each reads the others' shares of some
  // activations at the first of these rates, after waiting for the second's time.
  double gpus = 1;
  double peer_bytes_per_second = 0;
  double exchange_seconds = 0;
};

// What the GPUs that share a model gather in one step; see backend/cuda/device.h. Each part of a
// layer gathers the 16-bit inputs of its last matrix, and then that matrix's 32-bit outputs.
struct Exchanges {
  Exchanges(const ModelSpec& spec, double gpus) : output_bytes(4.0 * spec.vocab_size) {
    const auto add_part = [&](double inner_bytes) {
      count += 2;
      row_bytes += inner_bytes + 4.0 * spec.hidden_size;
    };
    for (const LayerSpec& layer : spec.layers) {
      if (layer.attention())
        add_part(2.0 * (layer.latent() ? layer.latent()->output_size()
                                       : layer.attention()->query_size()));
      if (layer.recurrent()) add_part(2.0 * layer.recurrent()->value_size());
      if (layer.mlp()) add_part(2.0 * layer.mlp()->size);
      const ExpertsSpec* experts = layer.experts();
      // Of the experts' outputs, a GPU reads only its own columns.
      if (experts) add_part(4.0 * spec.hidden_size * experts->routing.chosen / gpus);
      if (experts && experts->shared_size > 0) add_part(2.0 * experts->shared_size);
    }
  }

  // The first exchange is that of the logits.
  int count = 1;
  double row_bytes = 0;
  double output_bytes;
};

// Estimates a step's time from two rooflines, one for the matrices and one for the mixers. It
// assumes that weights and KV have 16 bits, and that rows choose their experts independently and
// evenly.
class CostModel {
 public:
  CostModel(const ModelSpec& spec, const Machine& machine)
      : machine_(machine),
        costs_(spec),
        copies_of_kv_(spec.splits_pages() ? 1 : machine.gpus),
        exchanges_(spec, machine.gpus),
        position_bytes_(2 * costs_.kv_values),
        layout_(spec, [](const AttentionSpec& layer) {
          return std::size_t{2} * kPageTokens * layer.head_dim * (layer.latent_dim > 0 ? 1 : 2);
        }) {}

  double page_bytes() const { return static_cast<double>(layout_.page_bytes()); }
  const PartSizes& parts() const { return layout_.parts(); }
  int pool_pages() const { return pages_in(machine_.kv_bytes / copies_of_kv_); }
  int pages_in(double bytes) const {
    return static_cast<int>(std::min<double>(bytes / page_bytes(), kMaxPages));
  }

  // Each run is taken to read its own context, shared or not.
  double seconds(const Step& step, std::size_t outputs, int pages_read_on_host) const {
    double flops_of_mixers = 0;
    double read = 0;
    for (std::size_t i = 0; i < step.rows.size(); ++i) {
      const int position = step.rows[i].position;
      flops_of_mixers += costs_.mixing_flops(position + 1);
      const bool continues =
          i > 0 && step.rows[i - 1].position == position - 1 &&
          (step.rows[i - 1].page == step.rows[i].page || position % kPageTokens == 0);
      read += continues ? position_bytes_ + 2 * costs_.window_values
                        : costs_.bytes_read_at(position + 1);
    }
    const auto roofline = [&](double bytes, double flops) {
      return std::max(bytes / machine_.bytes_per_second, flops / machine_.flops_per_second);
    };
    const auto rows = static_cast<double>(step.rows.size());
    const double matrices = roofline(
        2 * (costs_.weights_read_by(rows) + (outputs > 0 ? costs_.head_weights : 0)),
        2 * (costs_.active_weights() * rows + costs_.head_weights * static_cast<double>(outputs)));
    const double over_the_bus = pages_read_on_host == 0 ? 0
                                                        : pages_read_on_host * page_bytes() /
                                                              machine_.host_bytes_per_second;
    return machine_.step_seconds + matrices + roofline(read * copies_of_kv_, flops_of_mixers) +
           over_the_bus + exchanging(rows, static_cast<double>(outputs));
  }

 private:
  double exchanging(double rows, double outputs) const {
    if (machine_.gpus <= 1) return 0;
    const double from_others =
        (exchanges_.row_bytes * rows + exchanges_.output_bytes * outputs) * (1 - 1 / machine_.gpus);
    return exchanges_.count * machine_.exchange_seconds +
           from_others / machine_.peer_bytes_per_second;
  }

  Machine machine_;
  ModelCosts costs_;
  // With latent attention, each GPU keeps and reads whole pages.
  double copies_of_kv_;
  Exchanges exchanges_;
  double position_bytes_;
  PageLayout layout_;
};

}  // namespace reasoning_core::simulate
