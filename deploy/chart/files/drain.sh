# Envoy's preStop hook. Envoy drops running requests on SIGTERM, which is sent when this ends.
# Arguments: the admin port, and the seconds for which to go on taking connections.
port=$1 delay=$2

# The official image has bash, but no curl.
admin() (
  exec 3<>"/dev/tcp/127.0.0.1/$port" || exit
  printf '%s %s HTTP/1.1\r\nhost: admin\r\ncontent-length: 0\r\nconnection: close\r\n\r\n' "$1" "$2" >&3
  cat <&3
)

admin POST /healthcheck/fail # kept-alive connections now close after their next response
sleep "$delay"
admin POST /drain_listeners
while [[ $(admin GET '/stats?filter=inference.downstream_rq_active') == *'rq_active: '[1-9]* ]]; do
  sleep 0.2
done
