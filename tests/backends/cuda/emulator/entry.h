// How Python calls a kernel, and learns its parameters from the compiler itself.

namespace emulator {

// One of NumPy's kinds, or 'V' for void, and a size.
struct Parameter {
    bool is_pointer;
    char kind;
    unsigned char size;
};

template <typename T>
constexpr Parameter DESCRIBED = {false, T(0.5) > T(0) ? 'f' : T(-1) < T(0) ? 'i' : 'u', sizeof(T)};
template <> constexpr Parameter DESCRIBED<bool> = {false, 'b', 1};
template <> constexpr Parameter DESCRIBED<f16> = {false, 'f', 2};
template <> constexpr Parameter DESCRIBED<void> = {false, 'V', 0};
template <typename T>
constexpr Parameter DESCRIBED<T*> = {true, DESCRIBED<T>.kind, DESCRIBED<T>.size};
template <typename T> constexpr Parameter DESCRIBED<const T*> = DESCRIBED<T*>;

struct Entry {
    void (*call)(void** arguments);
    const Parameter* parameters;
    int count;
};

template <auto KERNEL, typename = decltype(KERNEL)> struct EntryOf;

template <auto KERNEL, typename... Types> struct EntryOf<KERNEL, void (*)(Types...)> {
    template <int... I> static void call(void** arguments) {
        KERNEL(*static_cast<Types*>(arguments[I])...);
    }
    static constexpr int COUNT = sizeof...(Types);
    static constexpr Parameter PARAMETERS[COUNT + 1] = {DESCRIBED<Types>...};
    static constexpr Entry ENTRY = {call<__integer_pack(COUNT)...>, PARAMETERS, COUNT};
};

}  // namespace emulator
