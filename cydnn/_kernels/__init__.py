"""How cydnn's own kernels are written and launched, for every package that has some."""
