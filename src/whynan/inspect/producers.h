#pragma once

#include "whynan/inspect/node_graph.h"

namespace whynan::inspect {

// Which node last wrote each value, for wiring eager ops as they stream by. No record says when a value is
// freed, so one is forgotten after a long time without use.
class Producers {
 public:
  static constexpr std::string_view kForgetfulNote =
      "an input that lay unused while more than 131,072 other values were used shows as not recorded";

  void write(ValueId value, NodeId node, int slot) {
    // An op that hands a value on unchanged did not make it.
    const auto known = recent_.find(value.storage);
    if (known == recent_.end() || known->second.version != value.version)
      keep(value.storage, {value.version, node, slot});
  }

  Edge read(ValueId value, NodeId reader, int position) {
    Producer producer;
    if (const auto recent = recent_.find(value.storage); recent != recent_.end()) {
      producer = recent->second;
    } else if (const auto older = older_.find(value.storage); older != older_.end()) {
      keep(value.storage, producer = older->second);
    } else {
      may_have_missed_ = has_forgotten_;
    }
    if (producer.version != value.version) producer = {};
    return {producer.node, producer.slot, reader, position};
  }

  [[nodiscard]] bool may_have_missed() const { return may_have_missed_; }

 private:
  static constexpr size_t kGeneration = 131'072;

  struct Producer {
    uint64_t version = 0;
    NodeId node = kUnrecorded;
    int slot = 0;
  };

  void keep(uint64_t storage, Producer producer) {
    if (recent_.size() == kGeneration) {
      has_forgotten_ = !older_.empty();
      older_.swap(recent_);
      recent_.clear();
    }
    recent_[storage] = producer;
  }

  std::unordered_map<uint64_t, Producer> recent_;
  std::unordered_map<uint64_t, Producer> older_;
  bool has_forgotten_ = false;
  bool may_have_missed_ = false;
};

}  // namespace whynan::inspect
