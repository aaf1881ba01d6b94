"""A structure-aware fuzzer of everything that stepscope reads. Run it with scripts/fuzz."""
