# A small Flink cluster. From this folder, with a recipe.yaml and its inputs in it:
#   docker compose up --detach --build
#   docker compose run --rm tokenmill run recipe.yaml --runner flink --flink_master jobmanager:8081
x-flink: &flink
  image: flink:1.20-java17
  environment:
    FLINK_PROPERTIES: |
      jobmanager.rpc.address: jobmanager
      taskmanager.numberOfTaskSlots: 4
      taskmanager.network.sort-shuffle.min-buffers: 32

x-tokenmill: &tokenmill
  build: ../..
  entrypoint: tokenmill
  volumes: [".:/data"]

services:
  jobmanager:
    <<: *flink
    command: jobmanager
    ports: ["127.0.0.1:8081:8081"]

  taskmanager:
    <<: *flink
    command: taskmanager
    depends_on: [jobmanager]

  workers:
    <<: *tokenmill
    command: worker-pool
    network_mode: service:taskmanager # the two talk over loopback

  tokenmill:
    <<: *tokenmill
    profiles: [cli]
