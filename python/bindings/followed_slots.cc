// Follows the slots of a class that is written against Python's C API, such as `tp_call` and `nb_add`.
//
// A slot is a bare pointer, so each function gets a relay of its own from a fixed supply. Relays stay in
// place once their hooks are gone, since new subclasses have copied them.

#include "followed_slots.h"

#include <array>
#include <cstdint>
#include <type_traits>
#include <utility>

namespace whynan::python {
namespace {

namespace nb = nanobind;

constexpr size_t kRelaysPerSignature = 128;

// Null unless slots are followed. It takes the class, and what the call was given and gave.
PyObject* hook = nullptr;

PyObject* object_of(PyObject* value) { return value != nullptr ? value : Py_None; }
PyObject* object_of(PyTypeObject* type) { return reinterpret_cast<PyObject*>(type); }
template <typename Other>
PyObject* object_of(Other /*value*/) {
  return Py_None;
}

template <typename... Values>
bool tell_hook(PyTypeObject* type, Values... values) {
  const nb::object held = nb::borrow(hook);
  return nb::steal(PyObject_CallFunctionObjArgs(held.ptr(), type, object_of(values)..., nullptr)).is_valid();
}

bool tell_hook(PyTypeObject* type, PyObject* /*callable*/, PyObject* const* values, size_t flagged_count,
               PyObject* names, PyObject* result) {
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count) + (names != nullptr ? PyTuple_Size(names) : 0);
  const nb::object given = nb::steal(PyTuple_New(count));
  if (!given.is_valid()) return false;
  for (Py_ssize_t index = 0; index < count; ++index)
    PyTuple_SET_ITEM(given.ptr(), index, Py_NewRef(values[index]));
  return tell_hook(type, given.ptr(), result);
}

template <typename Result, typename... Arguments>
class Relays {
 public:
  using Function = Result (*)(Arguments...);

  // Null if none is left. Python compares slots, so a function has the same relay in each class.
  static Function of(Function function, PyTypeObject* type) {
    static constexpr auto kRelays = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array<Function, kRelaysPerSignature>{relay<kIndex>...};
    }
    (std::make_index_sequence<kRelaysPerSignature>());
    for (size_t index = 0; index < kRelaysPerSignature; ++index) {
      Target& target = targets_[index];
      if (target.function == nullptr) target = {function, reinterpret_cast<PyTypeObject*>(Py_NewRef(type))};
      if (target.function == function || kRelays[index] == function) return kRelays[index];
    }
    return nullptr;
  }

 private:
  struct Target {
    Function function;
    PyTypeObject* type;
  };

  template <size_t kIndex>
  static Result relay(Arguments... arguments) {
    return call(targets_[kIndex], arguments...);
  }

  [[gnu::noinline]] static Result call(const Target& target, Arguments... arguments) {
    const Result result = target.function(arguments...);
    if (hook == nullptr || PyErr_Occurred() != nullptr) return result;
    if constexpr (std::is_pointer_v<Result>) {
      if (result == nullptr || result == Py_NotImplemented || tell_hook(target.type, arguments..., result))
        return result;
      Py_DECREF(result);
      return nullptr;
    } else {
      return tell_hook(target.type, arguments...) ? result : -1;
    }
  }

  static inline std::array<Target, kRelaysPerSignature> targets_{};
};

// The slots of one class whose code lies in one library.
class Slots {
 public:
  Slots(PyTypeObject* type, uintptr_t start, uintptr_t end) : type_(type), start_(start), end_(end) {}

  void follow_all() {
    PyTypeObject& type = *type_;
    is_of_library = holds(type_) || holds(type.tp_dealloc) || holds(type.tp_methods);
    follow(type.tp_call, type.tp_new, type.tp_init, type.tp_vectorcall, type.tp_richcompare, type.tp_setattro,
           type.tp_descr_set, type.tp_iternext);
    if (PyNumberMethods* n = type.tp_as_number) {
      follow(n->nb_add, n->nb_subtract, n->nb_multiply, n->nb_remainder, n->nb_divmod, n->nb_power,
             n->nb_lshift, n->nb_rshift, n->nb_and, n->nb_xor, n->nb_or, n->nb_floor_divide,
             n->nb_true_divide, n->nb_matrix_multiply, n->nb_inplace_add, n->nb_inplace_subtract,
             n->nb_inplace_multiply, n->nb_inplace_remainder, n->nb_inplace_power, n->nb_inplace_lshift,
             n->nb_inplace_rshift, n->nb_inplace_and, n->nb_inplace_xor, n->nb_inplace_or,
             n->nb_inplace_floor_divide, n->nb_inplace_true_divide, n->nb_inplace_matrix_multiply);
    }
    if (PyMappingMethods* m = type.tp_as_mapping) follow(m->mp_subscript, m->mp_ass_subscript);
    if (PySequenceMethods* s = type.tp_as_sequence)
      follow(s->sq_concat, s->sq_inplace_concat, s->sq_item, s->sq_ass_item, s->sq_contains);
    follow_setters();
    // Each instance may have a function of its own, which `tp_call` reaches too.
    if (is_of_library && PyType_HasFeature(type_, Py_TPFLAGS_HAVE_VECTORCALL) != 0) {
      if (type.tp_call == PyVectorcall_Call) replace(type.tp_call);
      type.tp_flags &= ~Py_TPFLAGS_HAVE_VECTORCALL;
    }
  }

  bool is_of_library = false;
  bool is_complete = true;

 private:
  template <typename Pointer>
  bool holds(Pointer pointer) const {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    return address >= start_ && address < end_;
  }

  template <typename... Functions>
  void follow(Functions&... slots) {
    ((holds(slots) ? replace(slots) : void()), ...);
  }

  template <typename Result, typename... Arguments>
  void replace(Result (*&slot)(Arguments...)) {
    is_of_library = true;
    const auto relay = Relays<Result, Arguments...>::of(slot, type_);
    is_complete = is_complete && relay != nullptr;
    if (relay == nullptr) return;
    // `__call__` and its like have their own copy of the pointer.
    for (const nb::handle value : attributes()) {
      if (!Py_IS_TYPE(value.ptr(), &PyWrapperDescr_Type)) continue;
      void*& wrapped = reinterpret_cast<PyWrapperDescrObject*>(value.ptr())->d_wrapped;
      if (wrapped == reinterpret_cast<void*>(slot)) wrapped = reinterpret_cast<void*>(relay);
    }
    slot = relay;
  }

  void follow_setters() {
    if (type_->tp_getset == nullptr) return;
    for (const nb::handle value : attributes()) {
      if (!Py_IS_TYPE(value.ptr(), &PyGetSetDescr_Type)) continue;
      PyGetSetDef*& definition = reinterpret_cast<PyGetSetDescrObject*>(value.ptr())->d_getset;
      if (!holds(definition->set)) continue;
      definition = new PyGetSetDef(*definition);  // the library's own may be read-only
      replace(definition->set);
    }
  }

  [[nodiscard]] nb::list attributes() const {
    return type_->tp_dict != nullptr ? nb::borrow<nb::dict>(type_->tp_dict).values() : nb::list();
  }

  PyTypeObject* type_;
  uintptr_t start_;
  uintptr_t end_;
};

}  // namespace

void bind_followed_slots(nb::module_& module) {
  module.def("follow_slots", [](const nb::type_object& type, uintptr_t start, uintptr_t end) {
    Slots slots(reinterpret_cast<PyTypeObject*>(type.ptr()), start, end);
    slots.follow_all();
    return nb::make_tuple(slots.is_of_library, slots.is_complete);
  });
  module.def(
      "call_after_slots",
      [](nb::handle function) {
        Py_XDECREF(std::exchange(hook, function.is_none() ? nullptr : function.inc_ref().ptr()));
      },
      nb::arg("function").none());
}

}  // namespace whynan::python
