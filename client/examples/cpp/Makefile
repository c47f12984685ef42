# Needs protoc, grpc_cpp_plugin, pkg-config, and the headers of gRPC and protobuf.
PROTOS := ../../../protos
GENERATED := $(addprefix build/tensorwire/v1/,tensor.pb compute.pb compute.grpc.pb store.pb store.grpc.pb)

override CXXFLAGS += -std=c++20 -isystem build $(shell pkg-config --cflags grpc++ protobuf)
override LDLIBS += $(shell pkg-config --libs grpc++ protobuf)

build/example: main.cc $(GENERATED:=.o)
	$(CXX) $(CXXFLAGS) -Wall -Wextra -o $@ $^ $(LDLIBS)

$(GENERATED:=.o): %.o: build/generated
	$(CXX) $(CXXFLAGS) -c -o $@ $*.cc

build/generated: $(wildcard $(PROTOS)/tensorwire/v1/*.proto)
	mkdir -p build
	protoc -I $(PROTOS) --cpp_out=build --grpc_out=build \
		--plugin=protoc-gen-grpc="$$(command -v grpc_cpp_plugin)" $^
	touch $@
