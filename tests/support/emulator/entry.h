// Calls a kernel as the driver does: each of `values` points to the bytes of one parameter.
#include <string.h>
#include <utility>

template <typename T> static T value_at(const void* place) {
    T value;
    memcpy(&value, place, sizeof(T));
    return value;
}

template <typename... Parameters, size_t... AT>
static void call_with(void (*kernel)(Parameters...), void** values, std::index_sequence<AT...>) {
    kernel(value_at<Parameters>(values[AT])...);
}

template <typename... Parameters>
static void call_with(void (*kernel)(Parameters...), void** values) {
    call_with(kernel, values, std::index_sequence_for<Parameters...>());
}
