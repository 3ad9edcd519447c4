executable('openmp', 'openmp.c', c_args: '-fopenmp', link_args: '-fopenmp')
