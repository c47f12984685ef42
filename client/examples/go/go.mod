module tensorwire

go 1.19
