// Follows a caller's source, and writes its kernel's parameter types into the cubin for parameters.py.

struct __half;
struct __nv_bfloat16;

namespace cydnn_signature {

struct Parameter {
    bool is_pointer, is_const;
    char kind;
    bool is_enum;
    int size;
};

template <typename T> constexpr char kind = '?';
template <> constexpr char kind<bool> = 'b';
template <> constexpr char kind<__half> = 'f';
template <> constexpr char kind<__nv_bfloat16> = 'V';
template <> constexpr char kind<float> = 'f';
template <> constexpr char kind<double> = 'f';
template <> constexpr char kind<signed char> = 'i';
template <> constexpr char kind<short> = 'i';
template <> constexpr char kind<int> = 'i';
template <> constexpr char kind<long> = 'i';
template <> constexpr char kind<long long> = 'i';
template <> constexpr char kind<unsigned char> = 'u';
template <> constexpr char kind<unsigned short> = 'u';
template <> constexpr char kind<unsigned> = 'u';
template <> constexpr char kind<unsigned long> = 'u';
template <> constexpr char kind<unsigned long long> = 'u';

template <typename T, char KIND = kind<T>> constexpr int known_size = sizeof(T);
template <typename T> constexpr int known_size<T, '?'> = 0;

template <typename T, bool = __is_enum(T)> constexpr Parameter value = {false, false, kind<T>, 0, sizeof(T)};
template <typename T> constexpr Parameter value<T, true> = {false, false, kind<__underlying_type(T)>, true, sizeof(T)};

template <typename T> constexpr Parameter parameter = value<T>;
template <typename T> constexpr Parameter parameter<T*> = {true, false, kind<T>, 0, known_size<T>};
template <typename T> constexpr Parameter parameter<const T*> = {true, true, kind<T>, 0, known_size<T>};

template <typename Function> __device__ Function* pointer_to(Function*);
template <typename Function> struct Signature;
template <typename... Parameters>
struct Signature<void (*)(Parameters...)> {
    char mark[17] = "cydnn signature:";
    unsigned char count = sizeof...(Parameters);
    Parameter parameters[sizeof...(Parameters) + 1] = {parameter<Parameters>...};
};

}  // namespace cydnn_signature

#define CYDNN_DESCRIBE(...) \
    __device__ cydnn_signature::Signature<decltype(cydnn_signature::pointer_to(__VA_ARGS__))> cydnn_described;
