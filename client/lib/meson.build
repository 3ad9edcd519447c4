subdir('membership')
subdir('pool')

parts = static_library('allot-parts', member_sources, pool_sources, pic: true, dependencies: [common, threads],
  c_args: ['-fno-semantic-interposition', '-fno-plt'])

# The library's threads outlive a dlclose(), so it is never unloaded.
symbols = meson.current_source_dir() / 'liballot.map'
liballot = shared_library('allot', version: meson.project_version(), link_whole: parts, dependencies: [common, threads],
  link_args: ['-Wl,--version-script=' + symbols, '-Wl,-Bsymbolic-functions', '-Wl,-z,nodelete'],
  link_depends: symbols, install: true)
allot = declare_dependency(link_with: liballot, include_directories: includes, dependencies: threads)

# An archive has no version script. Linked into one object first, it can still keep internal names to itself.
prelinked = custom_target('allot-prelinked', input: [parts, common_library], output: 'prelinked.o',
  command: [cc.cmd_array(), '-r', '-nostdlib', cc.get_supported_link_arguments('-flinker-output=nolto-rel'),
    '-o', '@OUTPUT@', '-Wl,--whole-archive', '@INPUT@'])
localized = custom_target('allot-localized', input: prelinked, output: 'allot.o',
  command: [find_program('objcopy'), '--wildcard', '--keep-global-symbol=allot_*', '@INPUT@', '@OUTPUT@'])
static_library('allot', localized, install: true)

install_subdir(meson.project_source_root() / 'include', install_dir: get_option('includedir'), strip_directory: true)
import('pkgconfig').generate(name: 'allot', description: 'CPU thread budgets, and a pool that follows them',
  libraries: ['-L${libdir}', '-lallot'], libraries_private: [jansson, threads])
