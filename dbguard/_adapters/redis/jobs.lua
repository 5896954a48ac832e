-- A job's lease, and when its period began and it last succeeded.

-- A lost lease is held by UNKNOWN for GRACE milliseconds.
local UNKNOWN, GRACE = 'unknown', 3000
local JOB_TIMES = { 'period_began', 'succeeded_at' }

function operations.job(id, action, token, dropped, known, save, lasts, ...)
  write_even_if_full()
  local state, lease = of_type('hash', key('job', id)), key('job', id, 'lease')
  local lost = redis.call('HSETNX', state, 'format', 1) == 1 and known == '1'
  local holder, last = text(lease), redis.call('HGET', state, 'holder')
  if dropped == last then
    redis.call('HDEL', state, 'holder')
    last = false
  end
  if dropped == holder then
    redis.call('DEL', lease)
    holder = nil
  elseif not holder and (lost or last) then
    -- The lease vanished without a release, through a restart, an eviction, a step of the clock or
    -- a dead worker. If its run is still alive, that run gets time to renew it.
    holder = UNKNOWN
    redis.call('SET', lease, holder, 'PX', GRACE)
    redis.call('HDEL', state, 'holder')
  end
  local renewing = action == 'renew' and (holder == token or holder == UNKNOWN)
  -- A run whose lease had vanished does not get it back if another has started in the meantime.
  local overtaken = action == 'renew' and (redis.call('HGET', state, 'taker') or token) ~= token
  local mine = action ~= '' and (not holder or renewing) and not overtaken
  if mine then
    redis.call('SET', lease, token, 'PX', lasts)
    redis.call('HSET', state, 'holder', token, 'taker', token)
  elseif holder and redis.call('PTTL', lease) > tonumber(lasts) then
    redis.call('PEXPIRE', lease, lasts) -- The clock was stepped back.
  end
  local found, ages = { mine and 1 or 0 }, { ... }
  for i, name in ipairs(JOB_TIMES) do
    local stored = tonumber(redis.call('HGET', state, name))
    local at, age = stored, tonumber(ages[i])
    if age >= 0 and (save == '1' or not stored) then
      at = math.max(stored or 0, now - age)
    end
    at = at and math.min(at, now)
    if at ~= stored then
      redis.call('HSET', state, name, string.format('%d', at))
    end
    found[i + 1] = at and now - at or -1
  end
  found[#found + 1] = holder or ''
  return found
end
