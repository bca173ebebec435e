"""The compiled back end: operations that emit LLVM IR instead of computing."""
