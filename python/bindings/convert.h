// Builds an op from Python values by its list of fields, so that a new op needs no binding of its own.
// A nested struct is a dict, an activation is (name, parameter), and None leaves a field at its default.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <sstream>
#include <string>

#include "minidnn/ops.h"

namespace minidnn::bindings {

namespace py = pybind11;

template <class Use>
void for_each_activation(Use&& use) {
  for (int kind = 0; kind < Activation::kTable; ++kind) {
    Activation{Activation::Kind(kind), 1}.visit([&](auto functor) { use(Activation::Kind(kind), functor); });
  }
}

inline Activation to_activation(py::handle value) {
  const auto named = value.cast<std::pair<std::string, float>>();
  Activation result{Activation::kTable, named.second};
  for_each_activation([&](Activation::Kind kind, auto functor) {
    if (named.first == functor.kName) result.kind = kind;
  });
  if (result.kind == Activation::kTable && named.first != activations::Table::kName) {
    throw py::value_error("unknown activation '" + named.first + "'");
  }
  return result;
}

template <class T>
void assign(T& target, py::handle value) {
  if (value.is_none()) return;
  if constexpr (std::is_base_of_v<Tensor, T>) {
    static_cast<Tensor&>(target) = value.cast<Tensor>();
  } else if constexpr (std::is_same_v<T, Activation>) {
    target = to_activation(value);
  } else if constexpr (kHasFields<T>) {
    py::dict rest = value.cast<py::dict>().attr("copy")();
    std::istringstream names(T::kFieldNames);
    const auto take = [&](auto& field) {
      std::string name;
      std::getline(names >> std::ws, name, ',');
      try {
        assign(field, rest.attr("pop")(name, py::none()));
      } catch (const py::cast_error&) {
        throw py::type_error(std::string(T::kName) + "." + name + " has the wrong type or is out of range");
      }
    };
    std::apply([&](auto&... field) { (take(field), ...); }, target.fields());
    if constexpr (std::is_same_v<T, Epilogue> || std::is_same_v<T, GradEpilogue>) {
      target.activation.table = target.table.data();
    }
    if (!rest.empty()) {
      throw py::type_error(std::string(T::kName) + " has no field " + std::string(py::repr(rest.begin()->first)));
    }
  } else {
    target = value.cast<T>();
  }
}

template <size_t kIndex = 0>
Op to_op(const std::string& name, const py::dict& fields) {
  if constexpr (kIndex == std::variant_size_v<Op>) {
    throw py::value_error("unknown op '" + name + "'");
  } else {
    std::variant_alternative_t<kIndex, Op> op;
    if (name != op.kName) return to_op<kIndex + 1>(name, fields);
    assign(op, fields);
    return op;
  }
}

}  // namespace minidnn::bindings
