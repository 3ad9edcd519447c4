allot.conf(5)

# NAME

allot.conf - settings of allotd

# SYNOPSIS

_/etc/allot/allot.conf_

# DESCRIPTION

Each line is _key_ = _value_. A *#* starts a comment, and so does a *;* at the
start of a line. The file and every key are optional. An unknown key, a repeated
key, a bad value or a setting of more than 199 characters is an error. So is a
line that could be read only in part, such as _reserved = 0-3;48-51_.

*allotd --check* validates the file, and *systemctl reload allotd* applies it.
Running members get their new budgets and homes at once, but a program that allot
cannot resize keeps the thread count that it started with.

# KEYS

*divisor* = _NUMBER_
	Each device's share of threads is _processors_ / _devices_ / _divisor_,
	rounded down and at least 1. The default, 2, leaves half of the CPUs to
	data loaders and drivers. A member without a device gets a thread for
	each core of its part of the node instead, unless this key is set.

*reserved* = _CPU-LIST_ | *none*
	CPUs that are in no home and do not count as processors, written as the
	kernel writes them: _0-3,48-51_. By default, none. CPUs that the node
	lacks or has offline get a warning.

*devices* = _NUMBER_ | *auto*
	The number of accelerators, for a node where they cannot be counted. By
	default they are found on the PCI bus, by vendor and class.

*device_ids* = _VENDOR_:_DEVICE_, ...
	Further PCI functions to count as accelerators, by the hexadecimal ids
	that *lspci -nn* shows. A _DEVICE_ of \* matches all of that vendor's.

*lending* = *yes* | *no*
	Whether elastic members may borrow idle cores. The default is *yes*.

# EXAMPLE

Keep four CPUs for the storage client, and give all the others out as threads:

```
reserved = 0-3
divisor = 1
```

# SEE ALSO

*allot*(1), *allotd*(8)
