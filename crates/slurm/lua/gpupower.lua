-- Makes GPU jobs wait for power in Slurm's queue. A site's job_submit.lua loads it with the lines
-- that `gpupower setup --queue` prints.
--
-- A job asks for a licence that stands for the watts which its GPUs need above their minimum. The
-- watts come from a table that gpupowerd writes, so nothing here waits for gpupowerd. Slurm has not
-- chosen the job's nodes yet, so this is an estimate, which gpupowerd corrects once the job runs.

local TABLE_VERSION = 1
local JOB_PENDING = 0
-- gpupowerd gets this long to give the later parts of a heterogeneous job their licences.
local LATER_PART_DELAY_S = 6
local GRES_FIELDS = { "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task" }

local last_text, last_table
-- By user, the parts so far of the heterogeneous job that is being submitted.
local earlier_parts = {}

-- The table is data, so it runs with no access to anything.
local function evaluate(text)
  if setfenv then
    return setfenv(assert(loadstring(text)), {})()
  end
  return assert(load(text, "gpupower's table", "t", {}))()
end

-- There is no table while the queue is turned off.
local function read_table(path)
  local file = io.open(path)
  if not file then
    return nil
  end
  local text = file:read("*a")
  file:close()
  if text ~= last_text then
    last_table, last_text = evaluate(text), text
  end
  assert(last_table.version == TABLE_VERSION, "this file is out of date; run `gpupower doctor`")
  return last_table
end

local function words(text, separators)
  local found = {}
  for word in (text or ""):gmatch("[^" .. separators .. "]+") do
    found[#found + 1] = word
  end
  return found
end

-- Slurm marks a number that was not given with the largest values of its type.
local function given(number)
  if number and number > 0 and number ~= slurm.NO_VAL16 and number < slurm.NO_VAL then
    return number
  end
  return nil
end

local function add_hosts(names, head, rest)
  local prefix, ranges, tail = rest:match("^(.-)%[(.-)%](.*)$")
  if not prefix then
    names[#names + 1] = head .. rest
    return
  end
  for _, range in ipairs(words(ranges, ",")) do
    local first, last = range:match("^(%d+)%-?(%d*)$")
    local format = "%s%s%0" .. #assert(first, "a bad list of nodes") .. "d"
    for number = tonumber(first), tonumber(last) or tonumber(first) do
      names.steps = names.steps + 1
      assert(names.steps <= 200000, "too long a list of nodes")
      add_hosts(names, format:format(head, prefix, number), tail)
    end
  end
end

local function expand(hostlist)
  local names = { steps = 0 }
  local marked = (hostlist or ""):gsub("%b[]", function(ranges)
    return (ranges:gsub(",", ";"))
  end)
  for _, item in ipairs(words(marked, ", ")) do
    add_hosts(names, "", (item:gsub(";", ",")))
  end
  return names
end

-- Adds the GPUs of a list such as `gres:gpu:h100:2` or `cpu=4,gres/gpu=1` to `gpus`, by type.
local function read_gres(job, field, list)
  for _, item in ipairs(words(list, ",")) do
    local parts = words((item:gsub("^gres[:/]", "")), ":=")
    local count = 1
    if #parts > 1 and parts[#parts]:match("^%d+$") then
      count = tonumber(table.remove(parts))
    end
    if parts[1] == "gpu" and count > 0 then
      local name = parts[2] or ""
      job.gpus[name] = job.gpus[name] or {}
      job.gpus[name][field] = count
    elseif (parts[1] == "shard" or parts[1] == "mps") and count > 0 then
      job.gpus[""] = job.gpus[""] or { tres_per_node = 1 }
    end
  end
end

local function read_options(job, variables)
  local options = {}
  for _, variable in pairs(variables or {}) do
    local name, value = variable:match("GPUPOWER_(%u+)=(.+)$")
    if name then
      options[name] = value
    end
  end
  job.is_strict, job.cap, job.pool = options.STRICT ~= nil, options.CAP, options.POOL
  job.choice = options.PROFILE and "other" or "plain"
  for _, written in ipairs(words(options.PROFILE, ", ")) do
    local profile = written:lower():gsub("%-", "_")
    if profile == "max_q" or (profile == "max_p" and job.choice ~= "max_q") then
      job.choice = profile
    end
  end
end

local function read_partitions(job, names, partitions)
  job.partitions = words(names, ",")
  for name, partition in pairs(names and {} or partitions) do
    if partition.flag_default == 1 then
      job.partitions = { name }
    end
  end
  job.may_be_exclusive = job.is_exclusive
  local shares = false
  for _, name in ipairs(job.partitions) do
    if partitions[name] and partitions[name].max_share == 0 then
      job.may_be_exclusive = true
    else
      shares = true
    end
  end
  job.is_exclusive = job.is_exclusive or (job.may_be_exclusive and not shares)
end

-- What a job asks for. For a change, `record` has what the request leaves as it is.
local function read_job(site, request, record, partitions)
  local job = { gpus = {}, is_exclusive = request.shared == 0 }
  for _, field in ipairs(GRES_FIELDS) do
    read_gres(job, field, request[field] or record[field])
  end
  job.tasks_per_gpu = given(request.ntasks_per_tres)
  if job.tasks_per_gpu and not next(job.gpus) then
    job.gpus[""] = {}
  end
  read_partitions(job, request.partition or record.partition, partitions)
  if not next(job.gpus) and not job.may_be_exclusive then
    return nil
  end
  job.min_nodes = given(request.min_nodes) or given(record.min_nodes)
  job.max_nodes = given(request.max_nodes) or given(record.max_nodes)
  job.cpus = given(request.min_cpus) or given(record.min_cpus) or 1
  job.tasks = given(request.num_tasks)
  if not job.tasks and record.min_cpus then
    job.tasks = math.ceil(job.cpus / (given(record.pn_min_cpus) or 1))
  end
  job.tasks_per_node = given(request.ntasks_per_node)
  job.sockets = given(request.sockets_per_node)
  job.nodes = expand(request.req_nodes)
  -- Only a plain list of features rules nodes out.
  local features = request.features or record.features or ""
  job.features = features:match("^[%w_.&,-]*$") and words(features, "&,") or {}
  read_options(job, request.spank_job_env or record.spank_job_env)
  if not job.pool and next(site.pools_of_accounts) then
    local account = request.account or record.account or request.default_account or ""
    job.pool = site.pools_of_accounts[account:lower()]
  end
  return job
end

local function cap_watts(text, card)
  local number, unit = text:lower():match("^%s*([%d.]+)%s*(%S*)%s*$")
  local scale = ({ [""] = 1, w = 1, kw = 1e3, mw = 1e6, ["%"] = card.full / 100 })[unit or "?"]
  number = tonumber(number or "")
  return number and scale and math.floor(number * scale + 1e-6)
end

-- One GPU's watts above its minimum: up to its floor, or for a strict job up to its target.
local function card_watts(job, card)
  local pool = card.pools[job.pool or "default"] or card.pools.default
  local range = pool[job.choice]
  local cap = job.cap and cap_watts(job.cap, card)
  local target = cap and math.max(pool.least, math.min(cap, pool.most)) or range.target
  return (job.is_strict and target or math.min(range.floor, target)) - card.minimum
end

-- A node's GPUs of one type, or of all: how many Slurm counts, how many cards those are (fewer
-- with MIG), and the watts of the cheapest and the dearest.
local function gpus_of(job, kind, name)
  local found = { count = 0, cards = 0, low = math.huge, high = 0 }
  for _, gpus in ipairs(kind.gpus) do
    if name == "" or name == gpus.type then
      found.count = found.count + gpus.count
      found.cards = math.min(found.cards + gpus.count, kind.card_count)
      for _, card in ipairs(gpus.cards) do
        local watts = card_watts(job, card)
        found.low, found.high = math.min(found.low, watts), math.max(found.high, watts)
      end
    end
  end
  found.low = math.min(found.low, found.high)
  return found
end

local function has_one_of(set, names)
  for _, name in ipairs(names) do
    if set[name] then
      return true
    end
  end
  return false
end

local function could_run_on(job, kind)
  for name, asked in pairs(job.gpus) do
    if gpus_of(job, kind, name).count < (asked.tres_per_node or 1) then
      return false
    end
  end
  for _, feature in ipairs(job.features) do
    if not kind.features[feature] then
      return false
    end
  end
  if #job.nodes > 0 and #job.nodes >= (job.max_nodes or job.min_nodes or 1) then
    if not kind.names then
      kind.names = {}
      for _, name in ipairs(expand(kind.nodes)) do
        kind.names[name] = true
      end
    end
    if not has_one_of(kind.names, job.nodes) then
      return false
    end
  end
  return has_one_of(kind.partitions, job.partitions)
end

local function gpu_count(job, asked, nodes)
  local tasks = job.tasks or nodes * (job.tasks_per_node or 1)
  return asked.tres_per_job
    or (asked.tres_per_task and asked.tres_per_task * tasks)
    or (asked.tres_per_node and asked.tres_per_node * nodes)
    or (asked.tres_per_socket and asked.tres_per_socket * (job.sockets or 1) * nodes)
    or math.ceil(tasks / job.tasks_per_gpu)
end

local function fewest_nodes(job, kind)
  local nodes = math.max(job.min_nodes or 1, math.ceil(job.cpus / kind.cpus))
  nodes = math.max(nodes, math.min(#job.nodes, job.max_nodes or math.huge))
  if job.tasks and job.tasks_per_node then
    nodes = math.max(nodes, math.ceil(job.tasks / job.tasks_per_node))
  end
  for name, asked in pairs(job.gpus) do
    local per_node = asked.tres_per_node or gpus_of(job, kind, name).count
    nodes = math.max(nodes, math.ceil(gpu_count(job, asked, 1) / per_node))
  end
  return nodes
end

-- The least and the most that the job would need on nodes of one kind.
local function watts_on(job, kind, fewest, most)
  local low, high = 0, 0
  for name, asked in pairs(job.gpus) do
    local gpus = gpus_of(job, kind, name)
    local cards = math.ceil(gpu_count(job, asked, fewest) * gpus.cards / gpus.count)
    low = low + gpus.low * cards
    cards = gpu_count(job, asked, most)
    if not (asked.tres_per_job or asked.tres_per_task) then
      cards = math.min(cards, gpus.cards * most)
    end
    high = high + gpus.high * cards
  end
  local all = gpus_of(job, kind, "")
  if job.is_exclusive then
    low = math.max(low, all.low * all.cards * fewest)
  end
  if job.may_be_exclusive then
    high = math.max(high, all.high * all.cards * most)
  end
  return low, high + kind.wake * most
end

-- The same over all the nodes that the job could get.
local function estimate(site, job)
  local kinds, node_count = {}, 0
  for _, kind in ipairs(site.kinds) do
    if could_run_on(job, kind) then
      -- A job that wants no GPUs, and need not get any, should not wait for them.
      if #kind.gpus == 0 then
        return 0, 0
      end
      kinds[#kinds + 1], node_count = kind, node_count + kind.node_count
    end
  end
  local least, most = math.huge, 0
  for _, kind in ipairs(kinds) do
    local fewest = fewest_nodes(job, kind)
    -- Slurm itself refuses a job that is larger than the cluster.
    if fewest <= node_count then
      local nodes = math.max(fewest, math.min(job.max_nodes or 0, node_count))
      local low, high = watts_on(job, kind, fewest, nodes)
      least, most = math.min(least, low), math.max(most, high)
    end
  end
  return math.min(least, most), most
end

local function refuse(job, watts, most)
  local remedy = "Ask for fewer GPUs, or for less power with --gpu-power-cap"
  if job.is_strict then
    remedy = remedy .. ", or drop --gpu-power-strict"
  end
  slurm.log_user(
    "gpupower: this job could never start. Its GPUs need %d W above their minimum to reach their "
      .. "%s, and the power budget has %d W for that even on an idle cluster. %s.",
    watts,
    job.is_strict and "targets" or "floors",
    most,
    remedy
  )
end

-- The watts to ask for, or nil for a job that could never start. `earlier` has what the earlier
-- parts of a heterogeneous job need and ask for, and gets this part's too.
local function watts_for(site, job, earlier)
  if not job or not site.most then
    return 0
  end
  local least, most = estimate(site, job)
  earlier.least = earlier.least + least
  if earlier.least > site.most then
    refuse(job, earlier.least, site.most)
    return nil
  end
  -- A job that may fit must not wait for ever because of an estimate.
  if earlier.asked + most > site.most then
    most = math.max(least, math.min(most, (site.offered or site.most) - earlier.asked))
  end
  local watts = math.min(most, math.min(site.total, site.most) - earlier.asked)
  earlier.asked = earlier.asked + watts
  return watts
end

-- A list of licences without ours, and how many of ours it had.
local function without_ours(site, list)
  local others, watts = {}, 0
  for _, item in ipairs(words(list, ",;")) do
    local name, count = item:match("^([^:]*):?(%d*)$")
    if name == site.licence then
      watts = watts + (tonumber(count) or 1)
    else
      others[#others + 1] = item
    end
  end
  return others, watts
end

local function set_licences(site, request, list, watts)
  -- Slurm cannot combine a choice of licences with another licence.
  if list and list:find("|", 1, true) then
    return
  end
  local licences = without_ours(site, list)
  if watts > 0 then
    licences[#licences + 1] = ("%s:%d"):format(site.licence, watts)
  end
  local text = table.concat(licences, ",")
  if text ~= (request.licenses or "") then
    request.licenses = text
  end
end

local function submit(site, request, partitions)
  local part = given(request.het_job_offset)
  local earlier = earlier_parts[request.user_id]
  if not (part and earlier and earlier.next_part == part) then
    earlier = { least = 0, asked = 0 }
  end
  if part or request.het_job_offset == 0 then
    earlier.next_part = (part or 0) + 1
    earlier_parts[request.user_id] = earlier
  end
  local watts = watts_for(site, read_job(site, request, {}, partitions), earlier)
  if not watts then
    return slurm.ERROR
  end
  set_licences(site, request, request.licenses, part and 0 or watts)
  -- From 23.02, Slurm refuses a licence on a later part at submission, but lets it be added.
  if part and watts > 0 then
    local comment = request.admin_comment and request.admin_comment .. " " or ""
    request.admin_comment = ("%s%s=%d"):format(comment, site.licence, watts)
    request.begin_time = math.max(request.begin_time or 0, os.time() + LATER_PART_DELAY_S)
  end
  return slurm.SUCCESS
end

local function changes_size(request)
  for _, field in ipairs(GRES_FIELDS) do
    if request[field] then
      return true
    end
  end
  return request.partition
    or request.features
    or request.req_nodes
    or request.shared == 0
    or given(request.min_nodes)
    or given(request.num_tasks)
end

-- Only root and gpupowerd choose a job's watts. For others, they follow the job's size.
local function modify(site, request, record, partitions, uid)
  if request.licenses and (uid == 0 or uid == site.server_uid) then
    return slurm.SUCCESS
  end
  local _, watts = without_ours(site, record.licenses)
  if record.job_state % 256 == JOB_PENDING and changes_size(request) then
    local job = read_job(site, request, record, partitions)
    local needed = watts_for(site, job, { least = 0, asked = 0 })
    if not needed then
      return slurm.ERROR
    end
    -- The record does not show whether a job is exclusive, so only fewer GPUs or nodes lower it.
    local may_shrink = request.tres_per_job or request.tres_per_node or given(request.min_nodes)
    watts = may_shrink and needed or math.max(needed, watts)
  elseif not request.licenses then
    return slurm.SUCCESS
  end
  set_licences(site, request, request.licenses or record.licenses, watts)
  return slurm.SUCCESS
end

-- Runs `ours` on what the site's own function has let through. A fault of ours stops no job.
local function after(own, ours, table_path)
  return function(...)
    local verdict = own and own(...)
    if type(verdict) == "number" and verdict ~= slurm.SUCCESS then
      return verdict
    end
    local ok, result = pcall(function(...)
      local site = read_table(table_path)
      return site and ours(site, ...) or slurm.SUCCESS
    end, ...)
    if not ok then
      slurm.log_error("gpupower.lua: a job does not wait for power: %s", tostring(result))
      return slurm.SUCCESS
    end
    return result
  end
end

return function(table_path)
  slurm_job_submit = after(slurm_job_submit, submit, table_path)
  slurm_job_modify = after(slurm_job_modify, modify, table_path)
end
