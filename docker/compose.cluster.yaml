# A server whose persistent matrices are searched by Dask workers. See docs/cluster.md.
#
#   export TENSORWIRE_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.cluster.yaml up --scale worker=4
#
# Whoever reaches the scheduler can run any code on the workers and the server. So the cluster has
# an internal network, and only the servers have published ports.
name: tensorwire-cluster

x-node: &node
  image: tensorwire:0.3.0-dask
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      EXTRAS: cpu,dask
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-dask: &dask
  <<: *node
  entrypoint: [dask]
  networks: [cluster]
  # The image's check is for the server.
  healthcheck:
    disable: true

services:
  scheduler:
    <<: *dask
    command: [scheduler, --host, scheduler, --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    environment:
      # How long a silent worker holds up searches. Dask's default is 5 minutes.
      DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL: 60s

  worker:
    <<: *dask
    # With no limit of Dask's, shards may take 80% of the container's memory.
    command:
      - worker
      - tcp://scheduler:8786
      - --nthreads=${WORKER_THREADS:-1}
      - --memory-limit=0
      - --no-nanny
      - --no-dashboard
      - --dashboard-address=127.0.0.1:0
    volumes:
      - data:/data:ro
    deploy:
      replicas: 2
    depends_on: [scheduler]

  server: &server
    <<: *node
    command: [--cluster, "tcp://scheduler:8786"]
    environment:
      TENSORWIRE_TOKEN: ${TENSORWIRE_TOKEN:?set it to the token that clients must send}
    ports:
      - 127.0.0.1:50051:50051
    networks: [default, cluster]
    volumes:
      - data:/data
    # Longer than the server's own grace period.
    stop_grace_period: 30s
    depends_on: [scheduler]

  # A second way in for searches, which follows the server's writes. Start it with --profile replica.
  replica:
    <<: *server
    profiles: [replica]
    command: [--cluster, "tcp://scheduler:8786", --read-only, --follow]
    ports:
      - 127.0.0.1:50061:50051
    volumes:
      - data:/data:ro

networks:
  cluster:
    internal: true

volumes:
  data:
