# One server, with its persistent tensors in a volume.
#
#   export TENSORWIRE_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up cpu
#   docker compose -f docker/compose.yaml up gpu
#
# The two share the port and the data, so run one at a time. Beside either, this starts a replica
# that follows its writes, on port 50061:
#
#   docker compose -f docker/compose.yaml up replica
name: tensorwire

x-server: &server
  environment:
    TENSORWIRE_TOKEN: ${TENSORWIRE_TOKEN:?set it to the token that clients must send}
  ports:
    - 127.0.0.1:50051:50051
  volumes:
    - data:/data
    - cache:/cache
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than the server's own grace period.
  stop_grace_period: 30s

services:
  cpu:
    <<: *server
    image: tensorwire:0.3.0-cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile

  gpu:
    <<: *server
    profiles: [gpu]
    image: tensorwire:0.3.0-cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        EXTRAS: cpu,cuda13
    # Named, so that a broken driver is an error and not a slow server.
    command: [--backend, cuda]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  replica:
    <<: *server
    profiles: [replica]
    image: tensorwire:0.3.0-cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [--read-only, --follow]
    ports:
      - 127.0.0.1:50061:50051
    volumes:
      - data:/data:ro
      - cache:/cache

volumes:
  data:
  cache:
