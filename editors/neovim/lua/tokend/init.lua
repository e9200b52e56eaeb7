-- tokend for Neovim: suggestions as ghost text, and rewrites of a selection.

local daemon = require("tokend.daemon")
local ghost = require("tokend.ghost")
local rewrite = require("tokend.rewrite")
local suggest = require("tokend.suggest")

local M = { accept = ghost.accept, dismiss = suggest.dismiss, suggestion = ghost.text }

local defaults = {
  cmd = { "tokend", "serve" },
  accept_key = "<Tab>",
  debounce_ms = 30,
  max_tokens = 64,
  max_lines = 8,
  lines_before = 128,
  lines_after = 32,
  files = function(_)
    return {}
  end,
}

local function map_accept_key(key)
  vim.keymap.set("i", key, function()
    return ghost.text() and "<Cmd>lua require('tokend').accept()<CR>" or key
  end, { expr = true, desc = "Accept tokend's suggestion" })
end

function M.setup(options)
  for name in pairs(options or {}) do
    assert(defaults[name] ~= nil, ("tokend: there is no option %q"):format(name))
  end
  local config = vim.tbl_extend("force", defaults, options or {})
  daemon.configure(config.cmd)

  local group = vim.api.nvim_create_augroup("tokend", { clear = true })
  local function on(events, callback)
    vim.api.nvim_create_autocmd(events, { group = group, callback = callback })
  end
  on({ "TextChangedI", "CursorMovedI" }, function()
    suggest.follow_cursor(config)
  end)
  on({ "InsertLeave", "BufLeave", "CompleteChanged" }, suggest.dismiss)
  on("ModeChanged", function() -- Ctrl-C leaves insert mode with no InsertLeave
    if vim.fn.mode() ~= "i" then
      suggest.dismiss()
    end
  end)
  on("BufUnload", function(event)
    suggest.forget(event.buf)
  end)

  vim.api.nvim_create_user_command("TokendRewrite", function(command)
    rewrite.start(command.line1, command.line2, command.args)
  end, { range = true, nargs = "+", desc = "Rewrite the lines as the instruction says" })
  vim.api.nvim_create_user_command("TokendCancel", rewrite.cancel, { desc = "Give up the running rewrites" })
  vim.api.nvim_create_user_command("TokendRestart", daemon.restart, { desc = "Start the daemon anew" })

  vim.cmd("highlight default link TokendGhost Comment")
  if config.accept_key then
    map_accept_key(config.accept_key)
  end
end

return M
