// Calls Tensorwire from Go: an op, an upload, a search and an error.
//
//	go generate && go mod tidy
//	TENSORWIRE_TOKEN=... go run . 127.0.0.1:50051
package main

//go:generate protoc -I ../../../protos --go_out=module=tensorwire:. --go-grpc_out=module=tensorwire:. tensorwire/v1/tensor.proto tensorwire/v1/compute.proto tensorwire/v1/store.proto

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"regexp"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "tensorwire/v1"
)

const (
	rows, features = 20000, 64 // 5 MB of float32: more than one message may hold.
	chunkBytes     = 1 << 20
)

func encode(values []float32) []byte {
	data := make([]byte, 4*len(values))
	for i, value := range values {
		binary.LittleEndian.PutUint32(data[4*i:], math.Float32bits(value))
	}
	return data
}

func float32At(tensor *pb.Tensor, i int) float32 {
	return math.Float32frombits(binary.LittleEndian.Uint32(tensor.Data[4*i:]))
}

func int64At(tensor *pb.Tensor, i int) int64 {
	return int64(binary.LittleEndian.Uint64(tensor.Data[8*i:]))
}

func sent(tensor *pb.Tensor) *pb.Operand {
	return &pb.Operand{Source: &pb.Operand_Tensor{Tensor: tensor}}
}

func stored(name string) *pb.Operand {
	return &pb.Operand{Source: &pb.Operand_Stored{Stored: name}}
}

func vector(values ...float32) *pb.Operand {
	shape := []int64{int64(len(values))}
	return sent(&pb.Tensor{Dtype: pb.DataType_DATA_TYPE_FLOAT32, Shape: shape, Data: encode(values)})
}

// put uploads float32 data: a header that describes the tensor, and then its bytes in chunks.
func put(ctx context.Context, store pb.StoreServiceClient, name string, data []byte, shape ...int64) (*pb.PutResponse, error) {
	stream, err := store.Put(ctx)
	if err != nil {
		return nil, err
	}
	tensor := &pb.Tensor{Dtype: pb.DataType_DATA_TYPE_FLOAT32, Shape: shape, StreamId: 1}
	header := &pb.PutHeader{Name: name, Tensor: sent(tensor)}
	err = stream.Send(&pb.PutRequest{Part: &pb.PutRequest_Header{Header: header}})
	for err == nil && len(data) > 0 {
		chunk := &pb.Chunk{StreamId: tensor.StreamId, Data: data}
		if len(data) > chunkBytes {
			chunk.Data = data[:chunkBytes]
		}
		data = data[len(chunk.Data):]
		err = stream.Send(&pb.PutRequest{Part: &pb.PutRequest_Chunk{Chunk: chunk}})
	}
	// EOF means that the server has ended the call, and the status tells why.
	if err != nil && err != io.EOF {
		return nil, err
	}
	return stream.CloseAndRecv()
}

var onThisMachine = regexp.MustCompile(`^(unix:.*|(localhost|127\.0\.0\.1|\[::1\]):\d+)$`)

// security keeps the token from crossing a network in the clear.
func security(address string) grpc.DialOption {
	if onThisMachine.MatchString(address) {
		return grpc.WithInsecure()
	}
	return grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{}))
}

func run(address, token string) error {
	conn, err := grpc.Dial(address, security(address))
	if err != nil {
		return err
	}
	defer conn.Close()
	compute, store := pb.NewComputeServiceClient(conn), pb.NewStoreServiceClient(conn)

	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)

	cosine, err := compute.CosSim(ctx, &pb.CosSimRequest{X: vector(3, 4), Y: vector(4, 3)})
	if err != nil {
		return err
	}
	fmt.Printf("similarity %.4f\n", float32At(cosine.Similarity, 0))

	corpus := make([]float32, rows*features)
	for i := range corpus {
		corpus[i] = float32(int64(i)*int64(i)%1000003) / 1000003
	}
	written, err := put(ctx, store, "corpus", encode(corpus), rows, features)
	if err != nil {
		return err
	}
	fmt.Printf("stored %d x %d\n", written.Stored.Shape[0], written.Stored.Shape[1])

	lastRow := corpus[len(corpus)-features:]
	search := &pb.KnnRequest{Queries: vector(lastRow...), Corpus: stored("corpus"), K: 3}
	nearest, err := compute.Knn(ctx, search)
	if err != nil {
		return err
	}
	for i := 0; i < int(nearest.Indices.Shape[0]); i++ {
		fmt.Printf("row %d at %.4f\n", int64At(nearest.Indices, i), float32At(nearest.Distances, i))
	}

	search.Corpus = stored("missing")
	var trailer metadata.MD
	_, err = compute.Knn(ctx, search, grpc.Trailer(&trailer))
	for _, reason := range trailer.Get("tensorwire-reason") {
		fmt.Printf("status %d, reason %s\n", status.Code(err), reason)
	}
	return nil
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: go run . HOST:PORT")
	}
	if err := run(os.Args[1], os.Getenv("TENSORWIRE_TOKEN")); err != nil {
		log.Fatal(err)
	}
}
