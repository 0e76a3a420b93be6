#pragma once

// What an adapter calls. Only C types cross it, since an adapter is built by the user's own compiler. It is
// internal: an adapter is always built against the header of the whynan that loads it.

#include <cstddef>
#include <cstdint>

extern "C" {

enum WhynanOperandFlag : uint8_t {
  kWhynanWritten = 1,         // an input that the op writes in place
  kWhynanUnread = 2,          // an input whose values the op does not read
  kWhynanDifferentiable = 4,  // attached to a graph
  kWhynanWeight = 8,          // a leaf of that graph
  kWhynanMayKeep = 16,        // written by code that whynan does not know, which may leave any part as it was
  kWhynanReadEarlier = 32,    // unread, since the op ran before it was reported; it may have read it then
};

struct WhynanOperand {
  void* storage;  // from new_storage; null for a scalar argument
  const void* data;
  const int64_t* shape;
  const int64_t* strides;  // in elements; null for dense row-major data
  int64_t offset;          // of data in the storage, in elements
  int64_t storage_bytes;
  double scalar;
  int32_t rank;
  // Where one call on a device does the work of an op for each place in its lists: 1 + that place. 0 for an
  // operand of them all, and in any other call.
  uint32_t lane;
  uint8_t dtype;  // from dtype_named
  uint8_t flags;
  uint8_t device;  // 0 for the host, or 1 + the index of a CUDA device
};

struct WhynanCall {
  const void* op;  // from the Python module's define_op
  uint32_t stack;  // from its define_stack
  const WhynanOperand* inputs;
  size_t input_count;
  const WhynanOperand* outputs;
  size_t output_count;

  // Derivative nodes are numbered from 1, consecutively on each thread; 0 is none.
  uint64_t first_new_node;  // those made since the thread's last op, up to but not including `end_new_node`
  uint64_t end_new_node;
  uint64_t running_node;  // the one whose derivative this op is part of
  bool differentiable;    // whether the op itself made a node

  // See whynan::Rerun. May be null.
  bool (*rerun)(void* context, double* const* inputs, size_t output, double* result, size_t count);
  // The call as Python source, for a reproducer. Valid until the thread's next use. Both may be null.
  const char* (*to_python)(void* context);
  void* context;
  // Makes those two stand for one lane of the call, counted from 0. May be null.
  void (*choose_lane)(void* context, size_t lane);
};

// The ranks of a collective or of a message.
struct WhynanPeers {
  const char* group;  // its name, which is the same on all of them
  int64_t rank;       // ours, in the group
  int64_t peer;       // the root, or the other end; -1 for none or any
  int64_t tag;
};

struct WhynanSentinelApi;

// No function throws. Any thread may call them.
struct WhynanApi {
  uint8_t (*dtype_named)(const char* name);  // 0 for a type that whynan cannot read
  // A record lasts as long as the process. Clearing makes it fit for other memory.
  void* (*new_storage)();
  void (*clear_storage)(void* storage);
  // For an op with a written input, and no other; `after` or `failed` follows on the same thread.
  void (*before)(const WhynanCall* call);
  bool (*after)(const WhynanCall* call);  // whether an operand's record holds origins, which must not be lost
  void (*failed)(const WhynanCall* call);
  // For a collective, before it starts. Its inputs may be sent and its outputs filled; one may be both.
  void (*exchange)(const WhynanCall* call, const WhynanPeers* peers);
  void (*unwatched)(const char* what, bool whole);
  uint8_t (*host_device)();  // what to give as `device` for a CPU tensor: 0, except under WHYNAN_DEFER
  // The host's thread pool, for large tensors.
  void (*use_pool)(int (*threads)(),
                   void (*parallel_for)(int count, void (*task)(void*, int), void* context));
  const WhynanSentinelApi* (*sentinel)();
};

const WhynanApi* whynan_api();
}
