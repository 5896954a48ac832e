-- The operator's controls, the workers' reports, and the incidents.

local REPORT_LASTS = 5000

-- A different epoch means that Redis has lost the controls, so the worker restores those it knows.
function operations.controls(worker, epoch, known, changes)
  local controls = of_type('hash', key('controls'))
  local lost = redis.call('HGET', controls, 'epoch') ~= epoch
  known, changes = lost and cjson.decode(known) or {}, cjson.decode(changes)
  if next(known) or next(changes) then
    write_even_if_full()
    redis.call('HSETNX', controls, 'epoch', worker .. now)
    for name, value in pairs(known) do
      redis.call('HSETNX', controls, name, value)
    end
    for name, value in pairs(changes) do
      if value == '' then
        redis.call('HDEL', controls, name)
      else
        redis.call('HSET', controls, name, value)
      end
    end
    publish(worker, 'controls', '')
  end
  return redis.call('HGETALL', controls)
end

function operations.ask(worker)
  write_even_if_full()
  publish(worker, 'report', '')
  return now
end

function operations.report(worker, body)
  write_even_if_full()
  local reporters = of_type('zset', key('reporters'))
  redis.call('SET', key('report', worker), body, 'PX', REPORT_LASTS)
  redis.call('ZREMRANGEBYSCORE', reporters, 0, now - REPORT_LASTS)
  redis.call('ZADD', reporters, now, worker)
  redis.call('PEXPIRE', reporters, REPORT_LASTS)
end

-- If `lasts` is 0, returns all records. Otherwise stores pairs of key and text. An empty text
-- removes its record.
function operations.incidents(lasts, ...)
  local incidents, words = of_type('hash', key('incidents')), { ... }
  if lasts == '0' then
    return redis.call('HGETALL', incidents)
  end
  write_even_if_full()
  for at = 1, #words, 2 do
    if words[at + 1] == '' then
      redis.call('HDEL', incidents, words[at])
    else
      redis.call('HSET', incidents, words[at], words[at + 1])
    end
  end
  return redis.call('PEXPIRE', incidents, lasts)
end

-- Makes entries and jobs older by `by` milliseconds, for users' tests.
function operations.age(by, ...)
  for _, name in ipairs({ ... }) do
    local created, rest = string.match(text(name) or '', '^(%d+)( .*)')
    if created then
      local left = redis.call('PTTL', name)
      redis.call('SET', name, string.format('%d', math.max(0, created - by)) .. rest)
      if left >= 0 then
        redis.call('PEXPIRE', name, left - by)
      end
    end
    for _, time in ipairs(JOB_TIMES) do
      if redis.pcall('HEXISTS', name, time) == 1 then
        redis.call('HINCRBY', name, time, string.format('%d', -by))
      end
    end
  end
end
