proto_sources = files('address.c', 'page.c', 'request.c', 'varlink.c', 'work.c')
