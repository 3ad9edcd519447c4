if get_option('tests')
  cmocka = dependency('cmocka')
  subdir('pool')
  if get_option('daemon')
    subdir('unit')
    subdir('simulation')
    subdir('system')
    subdir('chaos')
  endif
endif
if get_option('benchmarks')
  subdir('bench/pool')
  subdir('bench/broker')
  subdir('bench/never_worse')
endif
