#pragma once

// The shadow, for an adapter that is built apart. See shadow.h for each function, and c_api.h for the rules.

#include "whynan/record/c_api.h"

extern "C" {

// See shadow::Precision.
enum WhynanCompute : uint8_t { kWhynanOwnType, kWhynanWiderType, kWhynanFloat64 };
struct WhynanPrecision {
  WhynanCompute type;
  bool rounds_results;
  uint8_t as;  // from dtype_named, or 0
  double scaled_peak;
};

// See runtime.h. Tensors and operations are the adapter's, and each is freed once.
struct WhynanShadowRuntime {
  bool (*run)(void* operation, void* const* inputs, WhynanPrecision precision, void** outputs);
  // Gives another tensor, which keeps `data` alive, or null.
  void* (*read)(void* tensor, const void** data, uint8_t* dtype);
  bool (*is_shared)(void* tensor);
  void (*free_tensor)(void* tensor);
  void (*free_operation)(void* operation);
};

struct WhynanShadowOutput {
  uint8_t dtype;
  int64_t elements;
  void* value;  // filled in
};

struct WhynanShadowCall {
  WhynanCall place;  // with no operands
  void* operation;
  void* const* inputs;  // values
  size_t input_count;
  WhynanShadowOutput* outputs;
  size_t output_count;
  int64_t read_elements;
};

// What the shadow does with an op.
struct WhynanShadowRule {
  bool can_follow;
  bool is_result;    // the program reads its operand
  bool is_template;  // its first operand only gives a shape
  bool overwrites;   // in place, it does not read its target
  bool is_copy;
  bool asserts_on_gpu;
  int picking_operand;
};

enum WhynanShadowNext : uint8_t { kWhynanGoOn, kWhynanJudgeRanking, kWhynanJudgeOutcome };
enum WhynanShadowSink : uint8_t { kWhynanResult, kWhynanLoss, kWhynanRanking, kWhynanOutcome };

// The caller lets one thread in at a time. No function throws.
struct WhynanShadowApi {
  // In place of the last one, all of whose values have been released.
  void (*start)(const WhynanShadowRuntime* runtime);
  WhynanShadowRule (*rule_of)(const void* op);
  bool (*follows_write)(uint8_t dtype, int64_t elements, void* const* inputs, size_t input_count);
  bool (*has_room_for_copy)(int64_t bytes);
  void (*recount)();
  bool (*wants_replay)(int64_t ops, int64_t input_bytes);
  void* (*add_leaf)(void* tensor, uint8_t dtype, int64_t elements);
  WhynanShadowNext (*follow)(const WhynanShadowCall* call);
  void* (*follow_move)(void* operation, void* input, int64_t elements);
  void (*hold)(void* value);
  void (*release)(void* value);
  void (*note_number)(void* value, double number);
  bool (*is_inexact)(void* value);
  // `part` has only its shape, strides and offset. `real` is a tensor.
  void (*judge)(WhynanShadowSink sink, const WhynanCall* place, void* value, const WhynanOperand* part,
                void* real);
  void (*judge_gradients)(void* const* values, void* const* real, size_t count);
  int64_t (*ops_to_rest)();
};

const WhynanShadowApi* whynan_shadow_api();
}
