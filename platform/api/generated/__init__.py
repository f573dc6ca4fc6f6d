"""Messages generated from the .proto files one folder up. `make stubs` writes them, so never edit them."""
