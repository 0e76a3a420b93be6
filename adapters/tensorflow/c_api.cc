#include "c_api.h"

#include <dlfcn.h>

#include <memory>

#include "whynan/base/error.h"

namespace whynan::tf_adapter {

Api api;

void load_api(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) throw Error(library + " is not loaded");
  const auto find = [&]<class Function>(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    if (function == nullptr) throw Error(std::string("it has no function ") + name);
  };
#define WHYNAN_TF_FIND(name, type) find(#name, api.name);
  WHYNAN_TF_FUNCTIONS(WHYNAN_TF_FIND)
#undef WHYNAN_TF_FIND
  find("_Z22EagerTensor_CheckExactPK7_object", api.is_eager_tensor);
  find("_Z18EagerTensor_HandlePK7_object", api.handle_of);
  find("_Z21TFE_Py_TapeSetIsEmptyv", api.has_no_tape);
}

void* status() {
  thread_local const std::unique_ptr<void, void (*)(void*)> status(api.TF_NewStatus(), api.TF_DeleteStatus);
  return status.get();
}

bool has_failed() {
  if (api.TF_GetCode(status()) == 0) return false;
  api.TF_SetStatus(status(), 0, "");
  return true;
}

}  // namespace whynan::tf_adapter
