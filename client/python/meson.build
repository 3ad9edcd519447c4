private = get_option('libexecdir') / 'allot'
install_subdir('hook', install_dir: private, exclude_directories: '__pycache__')
install_data('allot-hook.pth', install_dir: private / 'python')
foreach package : ['allot', '_allot']
  install_subdir(package, install_dir: private / 'python', exclude_directories: '__pycache__')
endforeach
meson.add_install_script('compile-bytecode', private / 'hook', private / 'python')

# A module, since the interpreter that loads it supplies the Python calls.
shared_module('follower', 'native/backlog.c', 'native/counts.c', 'native/driver.c', 'native/follower.c',
  'native/guests.c', 'native/libgomp.c', 'native/libraries.c', 'native/record.c', 'native/runtimes.c',
  'native/variables.c', 'native/watcher.c',
  dependencies: [allot, common, cc.find_library('dl', required: false)], gnu_symbol_visibility: 'hidden',
  install: true, install_dir: private / 'python/_allot')

# A relative link, so that the prefix can be moved.
to_prefix = ''
foreach level : (private / 'python/_allot').split('/')
  to_prefix += '../'
endforeach
install_symlink('liballot.so.0', install_dir: private / 'python/_allot',
  pointing_to: to_prefix + get_option('libdir') / 'liballot.so.0')
