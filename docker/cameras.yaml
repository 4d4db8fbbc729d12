# The cameras of `docker compose --profile cameras up`. Define each variable in .env.
# See docs/cameras.md.
cameras:
  door:
    url: rtsp://admin:${DOOR_PASSWORD}@${DOOR_HOST}/stream1
    every: 5
    lines:
      entrance: [0, 400, 1280, 400]
    zones:
      porch: [800, 0, 1280, 300]
