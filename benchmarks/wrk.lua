-- Posts the files in $IMAGE_PATHS (one path a line) in rotation, and prints the result as JSON.
local threads, requests, index = {}, {}, 0
valid_count = 0

function setup(thread)
  table.insert(threads, thread)
end

function init()
  for path in os.getenv("IMAGE_PATHS"):gmatch("[^\n]+") do
    local file = assert(io.open(path, "rb"))
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = "image/jpeg"}, file:read("*a")))
    file:close()
  end
end

function request()
  index = index % #requests + 1
  return requests[index]
end

function response(status, headers, body)
  if status == 200 and body:find('"detections":', 1, true) then
    valid_count = valid_count + 1
  end
end

function done(summary, latency)
  local total, errors = 0, summary.errors
  for _, thread in ipairs(threads) do
    total = total + thread:get("valid_count")
  end
  local socket_errors = errors.connect + errors.read + errors.write + errors.timeout
  print(string.format(
    '{"valid_count": %d, "error_count": %d, "seconds": %f, "p50_ms": %f, "p99_ms": %f}',
    total, summary.requests - total + socket_errors, summary.duration / 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
