// A kernel's asserts call this function, which the C library does not declare under NDEBUG.
#ifdef NDEBUG
extern "C" void __assert_fail(const char *, const char *, unsigned, const char *) noexcept;
#endif
