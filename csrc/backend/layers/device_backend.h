#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "backend/layers/eagle_model.h"
#include "backend/layers/mtp_model.h"
#include "backend/layers/transformer.h"
#include "base/numeric.h"

namespace reasoning_core {

// A Backend that runs a Network on a Device. It plans each step and frames it.
template <Device D>
class DeviceBackend final : public Backend {
 public:
  DeviceBackend(std::unique_ptr<D> device, const ModelSpec& spec, const Weights& weights)
      : spec_(spec), work_(std::move(device), spec) {
    load(weights);
  }

  BackendInfo info() const override { return device().info(); }
  void abandon() override { work_.abandoned = true; }
  std::byte* host_address(Slot slot) const override { return device().host_address(slot); }
  std::unique_ptr<PageCopier> new_copier() const override { return device().new_copier(); }

  void launch(const Step& step) override {
    StepPlan& plan = work_.plan;
    plan.build(step, device().task_rows(), spec_.layer_count());
    reserve(count_of(plan.rows), plan.sampled_rows);
    device().begin(plan);
    network_->forward(plan);
    device().submit();
  }

  StepResult& wait() override {
    StepResult& result = device().finish();
    const StepPlan& plan = work_.plan;
    for (int i = 0; plan.reports_experts && i < count_of(result.samples); ++i) {
      const Sample& sample = plan.step->samples[i];
      if (sample.routed_experts)
        result.samples[i].routed_experts = experts_of(plan.place[sample.row]);
    }
    return result;
  }

  void check_room(const Weights& weights, Precision precision) const override {
    device().check_room(weights, precision);
  }

  void replace_weights(const Weights& weights, Precision precision) override {
    network_.reset();
    device().start_reloading(weights, precision);
    load(weights);
  }

  void sleep(bool keep_weights) override {
    if (!keep_weights) {
      network_.reset();
      device().drop_weights();
    }
    device().sleep();
  }
  void wake() override { device().wake(); }

 private:
  D& device() const { return *work_.device; }

  void load(const Weights& weights) {
    if (weights.eagle) {
      network_ = std::make_unique<EagleModel<D>>(work_, spec_, weights, *weights.eagle);
    } else if (weights.mtp) {
      network_ = std::make_unique<MtpModel<D>>(work_, spec_, weights, *weights.mtp);
    } else {
      network_ = std::make_unique<Transformer<D>>(work_, spec_, weights);
    }
    device().finish_loading([this](int rows, int sampled_rows) { reserve(rows, sampled_rows); });
  }

  void reserve(int rows, int sampled_rows) {
    work_.reserve(rows);
    network_->reserve(rows, sampled_rows);
  }

  RoutedExperts experts_of(int row) const {
    RoutedExperts routed{.layers = spec_.layer_count(), .choices = spec_.most_chosen(), .ids = {}};
    routed.ids.assign(std::size_t{1} * routed.layers * routed.choices, RoutedExperts::kNone);
    for (int layer = 0; layer < routed.layers; ++layer) {
      if (!spec_.layers[layer].experts()) continue;
      const int chosen = spec_.layers[layer].experts()->routing.chosen;
      std::ranges::transform(device().chosen_experts(layer).subspan(row * chosen, chosen),
                             &routed.ids[layer * routed.choices],
                             [](int expert) { return static_cast<std::int16_t>(expert); });
    }
    return routed;
  }

  ModelSpec spec_;
  Workspace<D> work_;
  // This is null while the device has no weights.
  std::unique_ptr<Network> network_;
};

// Loads the weights onto the device, as an EAGLE head, an MTP head or a language model.
template <Device D>
std::unique_ptr<Backend> load_model(std::unique_ptr<D> device, const ModelSpec& spec,
                                    const Weights& weights) {
  return std::make_unique<DeviceBackend<D>>(std::move(device), spec, weights);
}

}  // namespace reasoning_core
